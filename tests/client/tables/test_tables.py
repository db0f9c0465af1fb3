import io

import numpy as np
import pandas as pd
import pytest

import synthetic
from fedcohort import InputError
from fedcohort_client.sources import read_rows, read_sites

STUDY = synthetic.parse(synthetic.study(id="id", missing=["?"]))
CLEAN = "id,age,lab,ward,died\n007,61,0.5,icu,1\n7,45.5,,medical,0\nx,70,-1.25,?,0\n"


def read(tmp_path, text, study=STUDY):
    path = tmp_path / "export.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_rows(study, path)


def test_a_clean_file(tmp_path):
    rows = read(tmp_path, CLEAN)
    expected = [[61, 0.5, 2], [45.5, np.nan, 0], [70, -1.25, np.nan]]
    np.testing.assert_array_equal(rows.values, expected)
    assert rows.outcome.tolist() == [1, 0, 0]
    assert rows.patients == 3


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.upper(),
        CLEAN.rstrip(),
        "\ufeff" + CLEAN,
        'Export of "age", 2020\n\n' + CLEAN,
        "sep=,\n" + CLEAN,
        CLEAN.replace("\n", "\n\n,,,,\n  \n"),
        CLEAN.replace("icu,1", "icu,1.0").replace("61", "6.1E+1"),
        CLEAN.replace("icu,1", "icu,TRUE"),
        CLEAN.replace("\n", ',"a, \nnote"\n').replace('"a, \nnote"', "note", 1),
        pd.read_csv(io.StringIO(CLEAN), dtype=str).iloc[:, ::-1].to_csv(quoting=1),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, text):
    assert read(tmp_path, text).digest == read(tmp_path, CLEAN).digest


def test_a_frame_reads_like_its_file(tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN), dtype={"id": str, "ward": "category"})
    frame_rows, expected = read_rows(STUDY, frame.set_axis([9, 9, 3])), read(tmp_path, CLEAN)
    np.testing.assert_array_equal(frame_rows.values, expected.values)
    np.testing.assert_array_equal(frame_rows.outcome, expected.outcome)


def test_every_problem_is_reported_at_once_with_its_line(tmp_path):
    text = "Title\nid,age,lab,wards,died\n\n1,300,high,icu,1\n,50,nan,icu,\n3,50,0,icu,2\n"
    with pytest.raises(InputError) as error:
        read(tmp_path, text)
    for problem in [
        'no column "ward". Is it "wards"?',
        '"age": 1 value is outside 0 to 120 (row 4',
        '"lab": 2 values are text where a number belongs (rows 4, 5; the first is "high")',
        '"id": 1 value is missing (row 5)',
        '"died": 1 value is missing (row 5)',
        '"died": 1 value is in no class of the study\'s outcome (row 6',
    ]:
        assert problem in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("id,age,lab,ward,died\n", "has no rows"),
        ("id,age,lab,ward,died", "has no rows"),
        (CLEAN + "4,50,0\n", "row 5: it has 3 cells"),
        (CLEAN + '4,50,"0,icu,1\n5,50,0,icu,1\n', "row 5"),
        (CLEAN.replace("0.5", '"1,234"').replace("-1.25", "2"), "decimals or thousands"),
        (CLEAN.replace("\n", ",n\n").replace("1,n", '1,"5 ft'), "row 2: a cell opens a quote"),
        (CLEAN.replace("icu", "ward 9"), "not among the levels medical, surgical, icu"),
        (CLEAN.replace("lab", "AGE"), '2 columns called "age"'),
        (CLEAN.replace("x", "é").encode("latin-1"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_invalid_values_can_count_as_missing(tmp_path):
    features = {"age": synthetic.number(0, 65, invalid="missing")}
    study = synthetic.parse(synthetic.study(features=features, missing=["?"]))
    ages = read(tmp_path, CLEAN.replace("61", "old"), study).values[:, 0]
    np.testing.assert_array_equal(ages, [np.nan, 45.5, np.nan])


def test_codes_that_differ_only_as_text_stay_apart():
    features = {"ward": {"type": "category", "levels": ["250.1", "250.10"]}}
    frame = synthetic.patients(2, 0).assign(ward=["250.10", "250.1"])
    rows = read_rows(synthetic.parse(synthetic.study(features=features)), frame)
    assert rows.values[:, 2].tolist() == [1, 0]


def test_a_patient_may_not_straddle_a_fixed_split():
    study = synthetic.parse(synthetic.study(id="id", split=synthetic.FIXED))
    frame = synthetic.patients(2, 0).assign(id="a", split=["train", "test"])
    with pytest.raises(InputError, match="both training and test rows"):
        read_rows(study, frame)


def test_sites_keep_their_names_and_their_own_patients():
    frame = synthetic.patients(5, 0).assign(id=1, site=["01", "North", " north", "North", "01"])
    sites = read_sites(STUDY, frame, "site")
    assert {name: (len(r), r.patients) for name, r in sites.items()} == {
        "North": (3, 1),
        "01": (2, 1),
    }
