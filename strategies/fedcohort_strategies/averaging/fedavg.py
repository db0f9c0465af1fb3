"""Federated averaging (McMahan et al., 2017): w <- sum over sites of (n_k / N) w_k."""

from fedcohort_strategies.averaging.averaging import Averaging


class FedAvg(Averaging):
    """Federated averaging, which is `Averaging` with nothing changed."""
