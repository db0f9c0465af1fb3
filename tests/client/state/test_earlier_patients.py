"""Two runs on nearly the same patients, whose totals would differ by a few rows."""

from contextlib import closing

import numpy as np
import pandas as pd
import pytest

import synthetic
from bench import Bench
from fedcohort_client.sources import read_rows
from fedcohort_client.state.earlier_patients import EarlierPatients
from fedcohort_client.state.store import Store
from fedcohort_core.protocol import envelope
from fedcohort_core.protocol.refusals import Refusal, RefusedError
from private_studies import secret
from processes import cli, write_study
from synthetic import hospitals, study

PATIENTS = synthetic.patients(300, 0).assign(id=[f"P{at}" for at in range(300)], extra=1.0)
OTHERS = synthetic.patients(300, 1).assign(id=[f"Q{at}" for at in range(300)], extra=1.0)
WITH_ID, WIDER = study(id="id"), study(features={"extra": synthetic.number()})
DROPPING = WIDER | {"preprocessing": {"incomplete_rows": "drop"}}
SPLIT = study(split=synthetic.FIXED)
RECODED = study(features={"ward": {"type": "category", "levels": ["medical", "icu", "surgical"]}})


def later_run(first, sites):
    """A bench for another study, whose sites have the stores of the first."""
    bench = Bench(study() | {"name": "later"}, sites)
    for name, site in bench.sites.items():
        site.hospital.store = first.sites[name].hospital.store
    return bench


def greeting_error(bench, site="A"):
    (message,) = envelope.address(bench.hello, [2])
    reply = bench.sites[site](message)
    return Refusal(reply.error.code) if reply.has_error() else None


def sums(bench):
    """Of age and lab over all patients, from the totals that the coordinator standardises with."""
    scaling = bench.scaling()
    return scaling.mean[0, :2] * scaling.classes[0].sum()


def test_two_studies_one_patient_apart_give_that_row_only_if_the_steward_agrees():
    sites = hospitals()
    before = sums(first := Bench(study(), sites))
    fewer = sites | {"A": sites["A"].drop(index=7)}
    second = later_run(first, fewer)
    assert greeting_error(second) is Refusal.NEARLY_SAME_PATIENTS
    assert Refusal.NEARLY_SAME_PATIENTS.needs_steward
    assert "only 1 (added, removed or with other values) from those for whom this site " in str(
        second.sites["A"].gate.refused
    )
    assert greeting_error(second, "B") is None

    second.sites["A"].hospital.new_run = True
    row = sites["A"].loc[7, ["age", "lab"]].astype(float)
    np.testing.assert_allclose(before - sums(second), row, atol=1e-3)
    assert not second.sites["A"].hospital.new_run
    assert greeting_error(second) is None


def test_a_run_that_was_only_greeted_binds_nothing_and_is_checked_again_before_it_answers():
    sites = hospitals()
    first = Bench(study(), sites)
    second = later_run(first, sites | {"A": sites["A"][1:]})
    second.grid.roll.agree_keys()
    first.scaling()

    def stop_at_a_refusal(site, message, reply):
        if refused := second.sites[site].gate.refused:
            raise refused
        return reply

    second.tamper = stop_at_a_refusal
    with pytest.raises(RefusedError, match="differ by only 1"):
        second.scaling()


def compared(store, table, frame):
    parsed = synthetic.parse(table)
    return EarlierPatients(store, parsed, read_rows(parsed, frame), 10)


def is_refused(*runs):
    """Whether the last run is refused after the others. Each is a study and a table."""
    with closing(Store.temporary(bytes(32))) as store:
        for run in runs[:-1]:
            with store.transaction():
                compared(store, *run).record()
        try:
            compared(store, *runs[-1]).require_distinct()
        except RefusedError:
            return True
        return False


def shuffled(frame):
    return frame.sample(frac=1, random_state=0)


def altered(column, patients, value):
    return PATIENTS.assign(**{column: PATIENTS[column].mask(PATIENTS.index < patients, value)})


def with_test_patients(count):
    return PATIENTS.assign(split=np.where(PATIENTS.index < count, "test", "train"))


@pytest.mark.parametrize("differing", [0, 1, 9, 10])
@pytest.mark.parametrize(
    ("earlier", "later", "change"),
    [
        (WITH_ID, WIDER | {"id": "id"}, lambda n: shuffled(PATIENTS[n:])),
        (WITH_ID, WITH_ID, lambda n: pd.concat([OTHERS[:n], PATIENTS])),
        (WITH_ID, WITH_ID, lambda n: altered("died", n, 1 - PATIENTS.died)),
        (WITH_ID, WITH_ID, lambda n: PATIENTS.assign(id=OTHERS.id)[n:]),
        (study(), study(), lambda n: shuffled(PATIENTS[n:])),
        (study(), study(), lambda n: shuffled(altered("lab", n, np.nan))),
        (study(), WITH_ID, lambda n: PATIENTS[n:]),
        (study(), DROPPING, lambda n: altered("extra", n, np.nan)),
        (study(), RECODED, lambda n: PATIENTS[: 300 - n]),
        (study(), SPLIT, with_test_patients),
    ],
    ids=[
        "removed, by identifier",
        "added, by identifier",
        "other outcomes",
        "new pseudonyms",
        "removed, by contents",
        "other values",
        "an identifier in one run",
        "incomplete rows, by position",
        "recoded, by position",
        "training patients against all",
    ],
)
def test_a_difference_of_one_to_nine_patients_is_refused(earlier, later, change, differing):
    assert is_refused((earlier, PATIENTS), (later, change(differing))) == (0 < differing < 10)


@pytest.mark.parametrize(("moved", "refused"), [(0, False), (1, True), (10, False)])
def test_patients_who_move_across_a_split_count(moved, refused):
    runs = ((SPLIT, with_test_patients(count)) for count in (100, 100 + moved))
    assert is_refused(*runs) == refused


def test_a_patient_counts_once_however_many_rows_differ():
    visits = pd.concat([PATIENTS, *[PATIENTS[:1]] * 20], ignore_index=True)
    assert is_refused((WITH_ID, visits), (WITH_ID, PATIENTS[1:]))
    assert is_refused((WITH_ID, visits), (WIDER | {"id": "id"}, PATIENTS))


def test_patients_with_equal_rows_are_told_apart():
    alike = PATIENTS.assign(age=60, lab=0)
    assert is_refused((study(), alike), (study(), alike[1:]))


def test_many_other_patients_pass_although_their_number_is_nearly_the_same():
    assert not is_refused((WITH_ID, PATIENTS), (WITH_ID, OTHERS[1:]))
    assert not is_refused((study(), PATIENTS), (study(), pd.concat([PATIENTS[30:], OTHERS[:31]])))


def test_patients_who_were_agreed_to_pass_in_any_later_study():
    agreed = (WITH_ID, PATIENTS), (WITH_ID, PATIENTS[1:])
    assert not is_refused(*agreed, (WIDER | {"id": "id"}, PATIENTS[1:]))
    assert not is_refused(*agreed, (WITH_ID, PATIENTS))
    assert is_refused(*agreed, (WITH_ID, PATIENTS[2:]))


def test_a_private_study_is_neither_refused_nor_recorded():
    assert not is_refused((study(), PATIENTS), (secret(), PATIENTS[1:]))
    assert not is_refused((secret(), PATIENTS), (study(), PATIENTS[1:]))


def test_check_tells_the_steward_beforehand(tmp_path):
    with closing(Store.open(tmp_path / "state")) as store, store.transaction():
        compared(store, WITH_ID, PATIENTS).record()
    write_study(tmp_path, WITH_ID, {"A": PATIENTS[2:]})
    done = cli("check", tmp_path / "study.toml", tmp_path / "A.csv", "--state", tmp_path / "state")
    assert done.returncode == 2
    assert "differ by only 2" in " ".join(done.stderr.split())
