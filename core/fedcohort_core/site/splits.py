"""Which rows each replicate trains on. Only the site's secret tells."""

import hmac
import math

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.site.rows import Rows
from fedcohort_core.study.study import Study

# A row's role in a replicate: TEST, or one of the folds 1 to FOLDS of its training rows.
TEST, FOLDS = 0, 5
# The fold that early stopping sets aside.
HOLDOUT = FOLDS


def generator(secret: bytes, *labels: object) -> np.random.Generator:
    """Random numbers that depend on the secret and the labels alone."""
    seed = hmac.digest(secret, repr(labels).encode(), "sha256")
    return np.random.default_rng(np.frombuffer(seed, "<u4"))


def stratified_roles(study: Study, rows: Rows, secret: bytes, place: int = 0) -> Array:
    """Each row's role, [replicate, row], drawn by patient within the patient's highest class.

    place: the site's, in the order of the sites' names.
    """
    validation = study.validation
    highest = np.zeros(rows.patients, dtype=int)
    np.maximum.at(highest, rows.patient, rows.outcome)
    highest[rows.by_patient(rows.test)] = -1
    strata = [np.flatnonzero(highest == index) for index in range(len(study.outcome.groups))]
    roles = np.full((study.replicates, rows.patients), TEST, dtype=np.uint8)
    for replicate, role in enumerate(roles):
        if replicate == study.left_out.start + place:
            continue
        fraction = validation.test_fraction if replicate and replicate in study.tested else 0
        # One order for two fractions would give test sets that differ by a patient or two.
        draw = generator(secret, validation.seed, "split", replicate, fraction)
        training = np.concatenate(
            [draw.permutation(stratum)[int(len(stratum) * fraction + 0.5) :] for stratum in strata]
        )
        role[training] = 1 + np.arange(len(training)) % FOLDS
    return roles.take(rows.patient, axis=1)


def repeats(study: Study) -> range:
    """The replicates that train on a random part of the saved model's rows."""
    return range(0) if study.tested.start == 0 else study.tested


def untested_classes(study: Study, trained: Array, min_cell: int) -> Array:
    """Flags for the classes of which a repeat has too few patients on either side of its split.

    The saved model's gradient less a repeat's is a sum over the test rows, and the outcome's part
    of it is over one class's. trained: [replicate, class] patients of the whole federation.
    """
    training = trained[repeats(study)]
    fewest = np.minimum(training, trained[0] - training).min(axis=0, initial=min_cell)
    return np.asarray((trained[0] > 0) & (fewest < min_cell))


def kept_in_training(study: Study, rows: Rows, roles: Array, classes: Array) -> Array:
    """The roles, with no patient of those classes among a repeat's test rows."""
    kept, roles = rows.by_patient(classes[rows.outcome])[rows.patient], roles.copy()
    for replicate in repeats(study):
        moved = kept & (roles[replicate] == TEST)
        roles[replicate, moved] = 1 + rows.patient[moved] % FOLDS
    return roles


def fewest_to_split(study: Study, min_cell: int) -> int:
    """How many patients must hold a term before the repeats may use it.

    Two repeats' sums and squares of a term give its values for up to two patients who are in only
    one of their test sets. With this many holders, under one study in a thousand has such a pair.
    """
    fraction, pairs = study.validation.test_fraction, math.comb(len(repeats(study)), 2)
    differs, holders = 2 * fraction * (1 - fraction), 2 * min_cell

    def chance_of_two_or_fewer() -> float:
        return sum(
            math.comb(holders, count) * differs**count * (1 - differs) ** (holders - count)
            for count in range(3)
        )

    while pairs * chance_of_two_or_fewer() > 1e-3:
        holders += 1 + holders // 100
    return holders
