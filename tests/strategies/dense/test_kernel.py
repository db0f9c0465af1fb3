import numpy as np
import pytest
import torch
from torch import nn

from fedcohort_strategies.dense.kernel import Batches, Stack
from fedcohort_strategies.dense.network import Network
from torch_twins import flat, torch_model


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("hidden", [(), (1,), (7,), (9, 4), (5, 1, 3)])
def test_stacked_steps_equal_autograd_with_torch_optim(hidden, optimizer):
    rng, network = np.random.default_rng(0), Network((6, *hidden, 1))
    steps, replicates, batch, decay = 8, 3, 10, np.array([0, 0.1, 0.02])
    start = rng.normal(0, 0.5, (replicates, network.size)).astype("f")
    inputs = rng.normal(size=(steps, replicates, batch, 7)).astype("f")
    inputs[..., -1] = 1
    outcome = rng.integers(0, 2, (steps, replicates, 1, batch)).astype("f")
    weight = rng.random(outcome.shape, dtype="f") / batch
    trained_weights = Stack(network, replicates, batch).train(
        start,
        [Batches(inputs, outcome, weight)],
        optimizer=optimizer,
        learning_rate=0.05,
        decay=decay,
    )
    for r in range(replicates):
        model = torch_model(network, start[r])
        kind = torch.optim.SGD if optimizer == "sgd" else torch.optim.Adam
        reference = kind(model.parameters(), lr=0.05)
        for x, y, w in zip(inputs[:, r, :, :-1], outcome[:, r, 0], weight[:, r, 0], strict=True):
            reference.zero_grad()
            loss = nn.functional.binary_cross_entropy_with_logits(
                model(torch.tensor(x))[:, 0], torch.tensor(y), torch.tensor(w), reduction="sum"
            )
            squares = sum(m.weight.square().sum() for m in model if isinstance(m, nn.Linear))
            (loss + decay[r] / 2 * squares).backward()
            reference.step()
        np.testing.assert_allclose(trained_weights[r], flat(model), atol=2e-5)


def test_several_classes_equal_autograd():
    rng, network = np.random.default_rng(2), Network((3, 4, 3))
    start, inputs = rng.normal(size=(1, network.size)).astype("f"), np.ones((1, 1, 8, 4), "f")
    inputs[..., :-1], classes = rng.normal(size=(8, 3)), rng.integers(0, 3, 8)
    truth = np.eye(3, dtype="f")[:, classes][None, None]
    batches, stack = (
        [Batches(inputs, truth, np.full((1, 1, 1, 8), 1 / 8, "f"))],
        Stack(network, 1, 8),
    )
    model = torch_model(network, start[0])
    loss = nn.functional.cross_entropy(
        model(torch.tensor(inputs[0, 0, :, :-1])), torch.tensor(classes)
    )
    assert stack.loss(start, batches)[0] == pytest.approx(loss.item(), rel=1e-5)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    trained_weights = stack.train(
        start, batches, optimizer="sgd", learning_rate=0.1, decay=np.zeros(1)
    )
    np.testing.assert_allclose(trained_weights[0], flat(model), atol=1e-6)


def test_numpy_scores_equal_torch():
    rng, network = np.random.default_rng(1), Network((4, 5, 3, 1))
    weights, inputs = rng.normal(size=network.size), rng.normal(size=(9, 4))
    expected = torch_model(network, weights)(torch.tensor(inputs)).detach().numpy()
    np.testing.assert_allclose(network.logits(weights, inputs).ravel(), expected.ravel())
