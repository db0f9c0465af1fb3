import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import synthetic
import vertical
from fedcohort import InputError
from fedcohort_core import arrays
from fedcohort_core.protocol.refusals import RefusedError
from fedcohort_strategies.designs.vertical import alignment
from fedcohort_strategies.designs.vertical.conversation import Speaker, converse
from fedcohort_strategies.designs.vertical.encryption import psi

NAMES = st.lists(st.sampled_from([f"p{at}" for at in range(12)]), min_size=1, max_size=20)


def aligned(first, second):
    return converse(
        lambda line: alignment.as_holder(line, first),
        lambda line: alignment.as_partner(line, second),
    )


@given(first=NAMES, second=NAMES)
def test_the_intersection_is_exact(first, second):
    for other in (second, first, ["q"]):
        for identifiers, intersection in zip((first, other), aligned(first, other), strict=True):
            assert intersection.keys == sorted(set(first) & set(other))
            matched = [intersection.keys[key] if key >= 0 else None for key in intersection.key]
            assert matched == [name if name in intersection.keys else None for name in identifiers]


def test_every_run_has_fresh_keys_and_its_own_order():
    names = [f"p{at}" for at in range(50)]
    first, second = (Speaker(lambda line: alignment.as_holder(line, names)).turn(b"") for _ in "ab")
    points = [
        set(psi.listed(arrays.from_bytes(message)["0/blinded"])) for message in (first, second)
    ]
    assert len(points[0] | points[1]) == 100
    assert alignment._shuffled(names) != alignment._shuffled(names)


def test_case_spaces_and_repeats_match_and_leading_zeros_tell_apart():
    table, data = vertical.two_tables(6)
    data["clinic"] = data["clinic"].assign(id=["007", " ab1 ", "AB1", "08", "Ünal", "x"])
    data["lab"] = data["lab"].assign(id=["7", "Ab1", "08", "08 ", "u\u0308NAL", "y"])
    holder, partner = vertical.parties(table, data)
    ours, theirs = aligned(holder.rows.keys, partner.rows.keys)
    assert (ours.key.tolist(), theirs.key.tolist()) == ([-1, 1, 1, 0, 2, -1], [-1, 1, 0, 0, 2, -1])


def test_zeros_lost_by_one_party_are_named_as_the_cause():
    numbers = [*range(990, 1010), 10_000]
    both = [f"{at:04}" for at in numbers], list(map(str, numbers))
    for order in (both, both[::-1]):
        with pytest.raises(RefusedError, match="leading zeros"):
            aligned(*order)
    assert len(aligned(both[0], both[1][10:])[0].keys) == 11


def test_a_letters_size_does_not_give_the_exact_count():
    def size(count):
        return len(
            Speaker(lambda line: alignment.as_holder(line, list(map(str, range(count))))).turn(b"")
        )

    assert size(203) == size(204)


def test_visits_are_matched_and_splits_are_by_patient():
    table, data = vertical.two_tables(60)
    clinic, lab = (pd.concat(frame.assign(visit=v) for v in (1, 2, 3)) for frame in data.values())
    lab = lab[lab.visit != 2].astype({"visit": float})
    holder, partner = vertical.parties(table | {"visit": "visit"}, {"clinic": clinic, "lab": lab})
    vertical.talk(holder, partner)
    key = holder.memory["common"]["key"]
    assert ((key >= 0) == (clinic.visit != 2)).all()
    for roles in holder.memory["drawn"]["roles"]:
        assert (
            pd.Series(roles[key[key >= 0]]).groupby(clinic.id.values[key >= 0]).nunique().max() == 1
        )


def test_no_identifier_column_or_no_common_patient_is_an_error():
    table, data = vertical.two_tables()
    with pytest.raises(InputError, match=r'Site lab: .* no column "id"'):
        synthetic.run(table, data | {"lab": data["lab"].drop(columns="id")})
    with pytest.raises(RefusedError, match="too few patients in common") as error:
        synthetic.run(table, data | {"lab": data["lab"].assign(id=lambda f: "Q" + f.id)})
    assert error.value.exit_status == 2
    with pytest.raises(RefusedError, match="no patient in common"):
        synthetic.run(table, data).models["m"].risk(
            {"clinic": data["clinic"][:1], "lab": data["lab"].loc[[5]]}
        )


@pytest.mark.parametrize("split", ["test", "train"])
def test_an_empty_split_is_refused(split):
    table, data = vertical.two_tables()
    data["clinic"] = data["clinic"].assign(split=split)
    with pytest.raises(RefusedError, match="the split leaves"):
        synthetic.run(table | {"validation": {"split": synthetic.FIXED}}, data)


def test_stored_features_are_not_used_for_other_patients():
    table, data = vertical.two_tables()
    first, used = vertical.parties(table, data | {"clinic": data["clinic"][:-1]})
    vertical.talk(first, used, 20)
    pairs = [vertical.parties(table, data | {"clinic": data["clinic"][1:]}) for _ in "ab"]
    pairs[0][1] = used
    for pair in pairs:
        vertical.talk(*pair)
    np.testing.assert_allclose(*(vertical.layer_weights(*pair) for pair in pairs), atol=1e-4)
