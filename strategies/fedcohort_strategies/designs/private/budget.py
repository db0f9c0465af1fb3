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

_CENSUS, _TABLE, _CENTRING = 0.03, 0.03, 0.12
_CENSUS_APART = 0.04
_MOST_STEPS = 2**10


class Spend(NamedTuple):
    """An entry of an accountant's history."""

    multiplier: float
    rate: float
    steps: int


def multiplier(study: Study, kind: str, times: int) -> float:
    """Noise over sensitivity, for each of the `times` releases of a stage of that kind."""
    assert study.privacy
    if kind == "private_census" and _samples(study):
        return 1 / _mu(
            *(_CENSUS_APART * part for part in (study.privacy.epsilon, study.privacy.delta))
        )
    return math.sqrt(times / _share(study, kind)) / _mu(*_joint(study))


def local_steps(study: Study, patients: float) -> dict[str, Spend]:
    """Each model that takes noisy steps at the site, given the site's noisy training size."""
    local = {name: model for name, model in models_of(study).items() if model.strategy == "fedavg"}
    mu2, guesses = _mu(*_joint(study)) ** 2 * _share(study, "training"), {}
    for name, model in local.items():
        # Few distinct rates, so that sites of like size share one calibration.
        batches = max(patients / model.batch_size, 1) if model.batch_size else 1
        epoch = min(round(2 ** (round(4 * math.log2(batches)) / 4)), _MOST_STEPS)
        steps = count_rounds(model) * model.local_epochs * epoch
        central = 1 / math.sqrt(math.log1p(mu2 * epoch**2 / steps))
        guesses[name] = Spend(central if epoch > 1 else math.sqrt(steps / mu2), 1 / epoch, steps)
    if all(spend.rate == 1 for spend in guesses.values()):
        return guesses
    scale = _calibrate(tuple(guesses.values()), _others(study), *_joint(study))
    return {name: s._replace(multiplier=s.multiplier * scale) for name, s in guesses.items()}


def spent(study: Study, patients: float) -> tuple[float, list[Spend]]:
    """A site's epsilon at the study's delta, and the history of a training patient there."""
    assert study.privacy
    epsilon, delta = _joint(study)
    history = [*_others(study), *local_steps(study, patients).values()]
    # A test patient's releases are all Gaussian, and come to the whole of mu.
    tested = eps_from_mu(mu=_mu(epsilon, delta), delta=delta)
    trained = (
        _epsilon(tuple(history), epsilon, delta) if any(s.rate < 1 for s in history) else tested
    )
    if _samples(study):
        history.insert(0, Spend(multiplier(study, "private_census", 1), 1, 1))
    return max(tested, trained) + study.privacy.epsilon - epsilon, history


def _samples(study: Study) -> bool:
    return any(
        model.strategy == "fedavg" and model.batch_size for model in models_of(study).values()
    )


def _joint(study: Study) -> tuple[float, float]:
    """The (epsilon, delta) within which releases are composed by the accountant."""
    assert study.privacy
    part = 1 - _CENSUS_APART * _samples(study)
    return study.privacy.epsilon * part, study.privacy.delta * part


def _share(study: Study, kind: str) -> float:
    """Of mu^2; for training and testing, that of one model."""
    described = {
        "private_census": _CENSUS * (not _samples(study)),
        "private_table": _TABLE * study.report.table_one,
    }
    left = 1 - sum(described.values())
    training = {"private_centring": _CENTRING, "training": (left - _CENTRING) / len(study.models)}
    return (described | training | {"private_evaluation": left / len(study.models)})[kind]


def _others(study: Study) -> tuple[Spend, ...]:
    """All of a training patient's releases but local steps, as one Gaussian release."""
    local = sum(model.strategy == "fedavg" for model in models_of(study).values())
    share = 1 - local * _share(study, "training")
    return (Spend(1 / (_mu(*_joint(study)) * math.sqrt(share)), 1, 1),) if share > 1e-9 else ()


@cache
def _mu(epsilon: float, delta: float) -> float:
    root = brentq(lambda mu: delta_eps_mu(eps=epsilon, mu=mu) - delta, 1e-6, 50, xtol=1e-14)
    return float(root) * (1 - 1e-6)


@cache
def _calibrate(
    guesses: tuple[Spend, ...], others: tuple[Spend, ...], epsilon: float, delta: float
) -> float:
    """The least factor on the guessed multipliers, to 1%, that keeps within the budget."""

    def fits(scale: float) -> bool:
        scaled = tuple(spend._replace(multiplier=spend.multiplier * scale) for spend in guesses)
        return _epsilon(others + scaled, epsilon, delta) <= epsilon

    low, high = 1.0, 1.08
    while not fits(high):
        low, high = high, high * 1.3
    while high > 1.01 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if fits(middle) else (middle, high)
    return high


@cache
def _epsilon(history: tuple[Spend, ...], about: float, delta: float) -> float:
    accountant = PRVAccountant()
    accountant.history = list(history)
    with warnings.catch_warnings():
        # They concern a rough first bound, and the logarithm of 1 - rate where the rate is 1.
        warnings.simplefilter("ignore")
        return float(accountant.get_epsilon(delta, eps_error=0.01 * about))
