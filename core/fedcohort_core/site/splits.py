"""Which rows each replicate trains on. Only the site's secret tells."""

import hmac
import math

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.site.rows import Rows
from fedcohort_core.study.study import Study

# A row's role in a replicate: TEST, or one of the folds 1 to FOLDS of its training rows.
TEST = 0
FOLDS = 5
# The fold that early stopping sets aside.
HOLDOUT = FOLDS


def generator(secret: bytes, *labels: object) -> np.random.Generator:
    """Random numbers that depend on the secret and the labels alone."""
    seed = hmac.digest(secret, repr(labels).encode(), "sha256")
    return np.random.default_rng(np.frombuffer(seed, "<u4"))


def stratified_roles(study: Study, rows: Rows, secret: bytes, place: int = 0) -> Array:
    """Draw each row's role, [replicate, row], by patient within the patient's highest class.

    place: the site's, in the order of the sites' names.
    """
    validation = study.validation
    highest_class = np.zeros(rows.patients, dtype=int)
    np.maximum.at(highest_class, rows.patient, rows.outcome)
    highest_class[rows.by_patient(rows.test)] = -1
    strata = [np.flatnonzero(highest_class == index) for index in range(len(study.outcome.groups))]
    roles = np.full((study.replicates, rows.patients), TEST, dtype=np.uint8)
    for replicate, patient_roles in enumerate(roles):
        if replicate == study.left_out.start + place:
            continue
        fraction = validation.test_fraction if replicate and replicate in study.tested else 0
        # One order for two fractions would give test sets that differ by a patient or two.
        random_numbers = generator(secret, validation.seed, "split", replicate, fraction)
        training_by_stratum = []
        for stratum in strata:
            test_count = int(len(stratum) * fraction + 0.5)
            training_by_stratum.append(random_numbers.permutation(stratum)[test_count:])
        training: Array = np.concatenate(training_by_stratum)
        patient_roles[training] = 1 + np.arange(len(training)) % FOLDS
    return roles.take(rows.patient, axis=1)


def repeats(study: Study) -> range:
    """The replicates that train on a random part of the saved model's rows."""
    return range(0) if study.tested.start == 0 else study.tested


def untested_classes(study: Study, trained: Array, min_cell: int) -> Array:
    """Flag the classes of which a repeat has too few patients on either side of its split.

    The saved model's gradient less a repeat's is a sum over the test rows, and the outcome's part
    of it is over one class's. trained: [replicate, class] patients of the whole federation.
    """
    everyone = trained[0]
    training = trained[repeats(study)]
    smaller_side: Array = np.minimum(training, everyone - training)
    fewest = smaller_side.min(axis=0, initial=min_cell)
    return np.asarray((everyone > 0) & (fewest < min_cell))


def kept_in_training(study: Study, rows: Rows, roles: Array, classes: Array) -> Array:
    """Copy the roles, moving patients of the flagged classes out of each repeat's test rows."""
    patient_must_train = rows.by_patient(classes[rows.outcome])
    row_must_train = patient_must_train[rows.patient]
    roles = roles.copy()
    for replicate in repeats(study):
        moved = row_must_train & (roles[replicate] == TEST)
        roles[replicate, moved] = 1 + rows.patient[moved] % FOLDS
    return roles


def fewest_to_split(study: Study, min_cell: int) -> int:
    """How many patients must hold a term before the repeats may use it.

    Two repeats' sums and squares of a term give its values for up to two patients who are in only
    one of their test sets. With this many holders, under one study in a thousand has such a pair.
    """
    fraction = study.validation.test_fraction
    pairs = math.comb(len(repeats(study)), 2)
    in_one_only = 2 * fraction * (1 - fraction)
    holders = 2 * min_cell

    def chance_of_two_or_fewer() -> float:
        return sum(
            math.comb(holders, count) * in_one_only**count * (1 - in_one_only) ** (holders - count)
            for count in range(3)
        )

    while pairs * chance_of_two_or_fewer() > 1e-3:
        holders += 1 + holders // 100
    return holders
