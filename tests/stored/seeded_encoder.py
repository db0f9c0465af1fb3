"""Weights for a ResNet-18 that follow from a seed, so that a stored share need not hold them."""

import math

import numpy as np


def seeded_weights(shapes):
    # NumPy promises that this generator's stream never changes.
    random, weights = np.random.RandomState(0), {}
    for name, shape in sorted(shapes.items()):
        if not shape:
            weights[name] = np.array(0)
        elif len(shape) > 1:
            spread = math.sqrt(1 / math.prod(shape[1:]))
            weights[name] = random.normal(0, spread, shape).astype(np.float32)
        elif name.endswith(("weight", "running_var")):
            weights[name] = random.uniform(0.8, 1.2, shape).astype(np.float32)
        else:
            weights[name] = random.normal(0, 0.05, shape).astype(np.float32)
    return weights
