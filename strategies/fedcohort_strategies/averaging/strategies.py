"""The averaging strategies, by the name that a model's `strategy` gives."""

from typing import Any

from fedcohort_strategies.averaging.fedadam import FedAdam
from fedcohort_strategies.averaging.fedavg import FedAvg
from fedcohort_strategies.averaging.fedprox import FedProx
from fedcohort_strategies.averaging.fedsgd import FedSgd
from fedcohort_strategies.averaging.fedyogi import FedYogi
from fedcohort_strategies.averaging.scaffold import Scaffold
from fedcohort_strategies.dense.trainer import Trainer

AVERAGING: dict[str, type[Trainer[Any]]] = {
    "fedavg": FedAvg,
    "fedprox": FedProx,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "fedsgd": FedSgd,
    "scaffold": Scaffold,
}
