"""Private studies for the tests."""

from bench import Bench
from synthetic import study

DP_SGD = {"type": "mlp", "hidden": [4], "batch_size": 32, "rounds": 4}
NOISY_UPDATES = {"type": "mlp", "hidden": [4], "strategy": "private_fedavg", "rounds": 4}
ALL_KINDS = {"m": {"type": "logistic", "rounds": 4}, "sgd": DP_SGD, "avg": NOISY_UPDATES}


def secret(models=None, epsilon=1.0, noise="own", **validation):
    table = study(models, **{"repeats": 1} | validation)
    return table | {"privacy": {"epsilon": epsilon, "delta": 1e-5, "noise": noise}}


def conducted(table, sites, *tamper):
    bench = Bench(table, sites, *tamper)
    return bench, bench.conduct()
