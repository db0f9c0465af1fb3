"""A dense network as a plain torch module, to compare the kernel with."""

import torch
from torch import nn


def torch_model(network, weights):
    modules = []
    for layer in network.layers(weights):
        linear = nn.Linear(layer.shape[1] - 1, layer.shape[0])
        linear.weight.data, linear.bias.data = (
            torch.tensor(layer[:, :-1]),
            torch.tensor(layer[:, -1]),
        )
        modules += [linear, nn.ReLU()]
    return nn.Sequential(*modules[:-1])


def flat(model):
    layers = [torch.column_stack([m.weight, m.bias]) for m in model if isinstance(m, nn.Linear)]
    return torch.cat([layer.flatten() for layer in layers]).detach().numpy()
