"""Numbers and identifiers in a table, however they are written."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import synthetic
from fedcohort import InputError
from fedcohort.drafting.draft import draft
from fedcohort_client.sources import read_rows
from fedcohort_client.tables import numbers
from fedcohort_strategies.studies import study_from_toml

STUDY = synthetic.parse(synthetic.study(features={"lab": synthetic.number(-1e9, 1e9)}, id="id"))


def read(**columns):
    rows = len(next(iter(columns.values())))
    return read_rows(
        STUDY, synthetic.patients(rows, 0).assign(age=50, id=range(rows)).assign(**columns)
    )


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1 234,5", "12\u00a0345", "1\u202f234\u202f567"], [1234.5, 12345, 1234567]),
        (["1'234.5", "1\u2019234"], [1234.5, 1234]),
        (["1,234.5", "2,500", "12,34,567"], [1234.5, 2500, 1234567]),
        (["1.234,5", "2.500", "-1.234.567"], [1234.5, 2500, -1234567]),
        (["2,55", "8.224", "1,125"], [2.55, 8224, 1.125]),
        (["0.5", "8,224", "1.125"], [0.5, 8224, 1.125]),
        (["1.125", "2"], [1.125, 2]),
        (["<1.0", "> 15", "\u22640.5", ">=1,000.5"], [1, 15, 0.5, 1000.5]),
    ],
)
def test_spellings_that_leave_no_doubt(cells, expected):
    assert read(lab=cells).values[:, 1].tolist() == expected


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["1,234", "2"], "decimals or thousands"),
        (["0.5", "2,55", "8.224"], "decimals or thousands"),
        (["12 34"], "text where a number belongs"),
        (["1,23,4"], "text where a number belongs"),
        (["<LOD"], "text where a number belongs"),
    ],
)
def test_other_spellings_are_refused(cells, cause):
    with pytest.raises(InputError, match=cause):
        read(lab=cells)


@given(
    st.lists(st.tuples(st.integers(-(10**9), 10**9), st.integers(0, 3)), min_size=1, max_size=6),
    st.sampled_from([("", "."), (",", "."), (" ", ","), (".", ","), ("", ","), ("'", ".")]),
)
def test_a_column_is_read_rightly_or_is_in_doubt(figures, marks):
    values = np.array([whole / 10**places for whole, places in figures])
    cells = [
        f"{value:,.{places}f}".translate(str.maketrans(dict(zip(",.", marks, strict=True))))
        for value, (_, places) in zip(values, figures, strict=True)
    ]
    table = numbers.Marks(semicolons=marks[1] == ",")
    parsed = numbers.parse(pa.chunked_array([cells]), set(), None, table)
    np.testing.assert_array_equal(parsed.values[~parsed.doubtful], values[~parsed.doubtful])


def test_limits_are_counted_for_the_steward():
    assert list(read(lab=["<1", "2", ">9"]).counts.values()) == [2]


def test_identifiers_that_were_taken_for_numbers():
    assert read(id=["1000", "1000.0", "1,000", "1e+03", "01000", "1E3"]).patients == 3
    with pytest.raises(InputError, match=r'"id": 2 values are .* a spreadsheet has rounded'):
        read(id=["1.23457E+11", "1,23457E+11", "123456789012"])


@pytest.mark.parametrize(("thousands", "decimal"), [(" ", ","), (".", ","), (",", ".")])
def test_init_reads_numbers_as_check_does(tmp_path, thousands, decimal):
    values = np.random.default_rng(0).lognormal(6.9, 0.4, 300).round(1)
    cells = [
        f"{value:,.1f}".translate(str.maketrans({",": thousands, ".": decimal})) for value in values
    ]
    frame = pd.DataFrame({"peptide": cells, "died": np.arange(300) % 2})
    frame.to_csv(tmp_path / "a.csv", sep=";", index=False)
    study = study_from_toml(draft(tmp_path / "a.csv", "died").text, "draft")
    np.testing.assert_array_equal(read_rows(study, tmp_path / "a.csv").values[:, 0], values)
