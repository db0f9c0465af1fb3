"""How a study's (epsilon, delta) is spent, accounted with Opacus.

Neighbouring data sets differ by adding or removing one patient. Gaussian releases compose exactly:
one with noise multiplier z has mu = 1 / z, and the squares of mu add (Dong, Roth and Su, 2022). So
each stage gets a share of mu^2. Training and test patients are different people, and so each side
has the whole budget.

Sampled batches need the numerical PRV accountant. Their rate follows from a site's noisy size, so
that count then has an (epsilon, delta) of its own, which is simply added.
"""

import math
import warnings
from functools import cache
from typing import NamedTuple

from opacus.accountants import PRVAccountant
from opacus.accountants.analysis.gdp import delta_eps_mu, eps_from_mu
from scipy.optimize import brentq

from fedcohort_core.study.study import Study
from fedcohort_strategies.designs.private.rules import count_rounds, models_of

# Shares of mu^2.
_CENSUS_SHARE = 0.03
_TABLE_SHARE = 0.03
_CENTRING_SHARE = 0.12
# The census's share of epsilon and delta, where it is accounted apart from the rest.
_CENSUS_APART = 0.04
_MOST_STEPS_AN_EPOCH = 2**10


class Spend(NamedTuple):
    """Some releases of one kind, as an entry of an accountant's history.

    multiplier: the noise's standard deviation over the sensitivity.
    rate: the chance that a patient is in any one of them.
    steps: how many there are.
    """

    multiplier: float
    rate: float
    steps: int


def multiplier(study: Study, kind: str, times: int) -> float:
    """Noise over sensitivity, for each of the `times` releases of a stage of that kind."""
    assert study.privacy
    if kind == "private_census" and _samples(study):
        return 1 / _mu(_CENSUS_APART * study.privacy.epsilon, _CENSUS_APART * study.privacy.delta)
    return math.sqrt(times / _share(study, kind)) / _mu(*_joint(study))


def local_steps(study: Study, patients: float) -> dict[str, Spend]:
    """What each model that takes noisy steps spends at a site of that noisy training size."""
    mu_squared = _mu(*_joint(study)) ** 2 * _share(study, "training")
    guesses = {}
    for name, model in models_of(study).items():
        if model.strategy != "fedavg":
            continue
        batches = max(patients / model.batch_size, 1) if model.batch_size else 1
        # Few distinct rates, so that sites of like size share one calibration.
        doublings = round(4 * math.log2(batches)) / 4
        steps_an_epoch = min(round(2**doublings), _MOST_STEPS_AN_EPOCH)
        steps = count_rounds(model) * model.local_epochs * steps_an_epoch
        if steps_an_epoch > 1:
            # By the central limit theorem for sampled steps (Bu, Dong, Long and Su, 2020).
            guess = 1 / math.sqrt(math.log1p(mu_squared * steps_an_epoch**2 / steps))
        else:
            guess = math.sqrt(steps / mu_squared)
        guesses[name] = Spend(multiplier=guess, rate=1 / steps_an_epoch, steps=steps)
    if all(spend.rate == 1 for spend in guesses.values()):
        return guesses
    scale = _calibrate(tuple(guesses.values()), _others(study), *_joint(study))
    return {
        name: spend._replace(multiplier=spend.multiplier * scale) for name, spend in guesses.items()
    }


def spent(study: Study, patients: float) -> tuple[float, list[Spend]]:
    """A site's epsilon at the study's delta, and the history of a training patient there."""
    assert study.privacy
    epsilon, delta = _joint(study)
    history = [*_others(study), *local_steps(study, patients).values()]
    # A test patient's releases are all Gaussian, and come to the whole of mu.
    test_epsilon = eps_from_mu(mu=_mu(epsilon, delta), delta=delta)
    training_epsilon = test_epsilon
    if any(spend.rate < 1 for spend in history):
        training_epsilon = _epsilon(tuple(history), epsilon, delta)
    if _samples(study):
        history.insert(0, Spend(multiplier(study, "private_census", 1), rate=1, steps=1))
    return max(test_epsilon, training_epsilon) + study.privacy.epsilon - epsilon, history


def _samples(study: Study) -> bool:
    """Whether some model takes its steps on sampled batches."""
    return any(
        model.strategy == "fedavg" and model.batch_size for model in models_of(study).values()
    )


def _joint(study: Study) -> tuple[float, float]:
    """The (epsilon, delta) within which releases are composed by the accountant."""
    assert study.privacy
    part = 1 - _CENSUS_APART if _samples(study) else 1.0
    return study.privacy.epsilon * part, study.privacy.delta * part


def _share(study: Study, kind: str) -> float:
    """The share of mu^2 of a stage of that kind; for training and testing, that of one model."""
    census = 0.0 if _samples(study) else _CENSUS_SHARE
    table = _TABLE_SHARE if study.report.table_one else 0.0
    for_models = 1 - (census + table)
    shares = {
        "private_census": census,
        "private_table": table,
        "private_centring": _CENTRING_SHARE,
        "training": (for_models - _CENTRING_SHARE) / len(study.models),
        "private_evaluation": for_models / len(study.models),
    }
    return shares[kind]


def _others(study: Study) -> tuple[Spend, ...]:
    """All of a training patient's releases but local steps, as one Gaussian release."""
    models_with_local_steps = sum(model.strategy == "fedavg" for model in models_of(study).values())
    share = 1 - models_with_local_steps * _share(study, "training")
    if share <= 1e-9:
        return ()
    mu = _mu(*_joint(study)) * math.sqrt(share)
    return (Spend(multiplier=1 / mu, rate=1, steps=1),)


@cache
def _mu(epsilon: float, delta: float) -> float:
    """A mu of Gaussian differential privacy just under the largest that gives (epsilon, delta)."""
    root = brentq(lambda mu: delta_eps_mu(eps=epsilon, mu=mu) - delta, 1e-6, 50, xtol=1e-14)
    return float(root) * (1 - 1e-6)


@cache
def _calibrate(
    guesses: tuple[Spend, ...], others: tuple[Spend, ...], epsilon: float, delta: float
) -> float:
    """The least factor on the guessed multipliers, to 1%, that keeps within the budget."""

    def is_within_budget(scale: float) -> bool:
        scaled = tuple(spend._replace(multiplier=spend.multiplier * scale) for spend in guesses)
        return _epsilon(others + scaled, epsilon, delta) <= epsilon

    low = 1.0
    high = 1.08
    while not is_within_budget(high):
        low = high
        high *= 1.3
    while high > 1.01 * low:
        middle = math.sqrt(low * high)
        if is_within_budget(middle):
            high = middle
        else:
            low = middle
    return high


@cache
def _epsilon(history: tuple[Spend, ...], expected_epsilon: float, delta: float) -> float:
    """The PRV accountant's epsilon for a history, to 1% of the one that is expected."""
    accountant = PRVAccountant()
    accountant.history = list(history)
    with warnings.catch_warnings():
        # They concern a rough first bound, and the logarithm of 1 - rate where the rate is 1.
        warnings.simplefilter("ignore")
        return float(accountant.get_epsilon(delta, eps_error=0.01 * expected_epsilon))
