import tomllib

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

import synthetic
from fedcohort import InputError, examples
from fedcohort.drafting import draft as drafting
from fedcohort.drafting.draft import draft
from fedcohort_client.tables.mapping import read_mapping
from processes import cli


def drafted(tmp_path, frame, outcome, **options):
    frame.to_csv(tmp_path / "data.csv", index=False)
    study_draft = draft(tmp_path / "data.csv", outcome, **options)
    return tomllib.loads(study_draft.text), study_draft


def untidy(rows=400):
    frame, rng = synthetic.patients(rows, 0), np.random.default_rng(0)
    frame.loc[:2, "ward"] = "leprosy"
    frame.loc[5, "age"] = 103.7
    return frame.assign(
        died=np.where(frame.died, "Dead", "Alive"),
        PatientID=[f"MRN{at // 2:05}" for at in range(rows)],
        visit_no=np.arange(rows) + 70_001,
        full_name=[f"Person {at % 300}" for at in range(rows)],
        admitted=pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(9, size=rows), "D"),
        hospital=rng.choice(["North", "South"], rows),
        days_to_death=np.where(frame.died, rng.integers(1, 30, rows), np.nan),
        crp=[
            *["<5"] * 4,
            *(f"{x:.1f}".replace(".", ",") for x in rng.gamma(2, 9, rows - 5)),
            "n/a",
        ],
        smoker=rng.choice(["yes", "YES ", "no", "?"], rows),
        stage=rng.choice([1, 2, 3], rows),
        hiv=np.arange(rows) == 7,
        **{'odd "name"\t# [x]': rng.normal(size=rows)},
    )


def test_init_then_simulate_with_no_edit(tmp_path):
    frame = untidy().assign(died=lambda f: f.died.mask(f.index == 9))
    frame.to_excel(data := tmp_path / "export.xlsx", index=False, startrow=2)
    init = ["init", data, "--outcome", "DIED", "--out", study := tmp_path / "study.toml"]
    assert "alone nearly gives the outcome away" in cli(*init).stdout
    done = cli(
        "simulate", study, "--data", data, "--site-column", "hospital", "--out", tmp_path / "run"
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "run" / "report.html").exists()
    assert (cli(*init).returncode, study.read_text().startswith("# A draft")) == (2, True)


def test_nothing_rare_or_identifying_is_copied_and_each_omission_is_named(tmp_path):
    table, study_draft = drafted(tmp_path, untidy(), "died")
    assert table["id"] == "PatientID"
    assert table["outcome"] == {"column": "died", "positive": ["Dead"], "negative": ["Alive"]}
    features = table["features"]
    assert list(features) == ["age", "lab", "ward", "crp", "smoker", "stage", 'odd "name"\t# [x]']
    assert features["age"]["range"] == [0, 140]
    assert (features["stage"]["levels"], len(features["smoker"]["levels"])) == ([1, 2, 3], 2)
    assert features["crp"]["type"] == "number"
    assert not [
        word for word in ("leprosy", "103", "MRN", "Person", "2020") if word in study_draft.text
    ]
    reasons = {
        "visit_no": "identifier",
        "full_name": "identify",
        "admitted": "date",
        "hospital": "site",
        "days_to_death": "gives the outcome away",
        "hiv": "nearly constant",
    }
    for name, reason in reasons.items():
        assert any(name in note and reason in note for note in study_draft.notes), name


@pytest.mark.parametrize(
    ("column", "rare", "positive"),
    [
        ("grade", 3, None),
        ("grade", -1, None),
        ("grade", 3, ["1", "2"]),
        ("ward", "leprosy", None),
        ("stage", 9, None),
        ("age", -999, None),
        ("age", "a minor", None),
    ],
)
def test_the_draft_is_the_same_with_a_rare_value_as_with_an_empty_cell(
    tmp_path, column, rare, positive
):
    rng = np.random.default_rng(0)
    frame = synthetic.patients(400, 0).assign(
        grade=rng.integers(3, size=400), stage=rng.integers(1, 4, size=400)
    )
    drafts = []
    for cell in (rare, None):
        cells = frame[column].astype(object).mask(frame.index == 7, cell)
        drafts.append(
            drafted(tmp_path, frame.assign(**{column: cells}), "grade", positive=positive)
        )
    (_, with_rare), (_, with_gap) = drafts
    assert with_rare.text == with_gap.text
    assert any("rare" in note for note in with_rare.notes)


def test_one_patients_extreme_moves_no_end_of_a_range(tmp_path):
    frame = synthetic.patients(400, 0)
    tables = [
        drafted(tmp_path, frame.assign(age=frame.age.mask(frame.index == 7, age)), "died")[0]
        for age in (100, 250, 5000)
    ]
    assert [table["features"]["age"]["range"] for table in tables] == [[0, 130]] * 3


def test_a_positive_value_is_written_as_typed_whether_rare_or_absent(tmp_path):
    frame = synthetic.patients(400, 0)
    with_rare, without = (
        drafted(tmp_path, patient_rows, "died", positive=["1", "2"])[1]
        for patient_rows in (frame.assign(died=frame.died.mask(frame.index == 7, 2)), frame)
    )
    assert with_rare.text == without.text
    assert "positive = [1, 2]" in without.text
    assert any("Check the spelling" in note for note in without.notes)


def test_a_level_of_one_patient_with_many_rows_is_rare(tmp_path):
    frame = synthetic.patients(300, 0).assign(subject=np.arange(300).clip(max=280) * 7)
    frame.loc[280:, "ward"] = "leprosy"
    assert "leprosy" not in drafted(tmp_path, frame, "died")[1].text


@pytest.mark.parametrize("name", ["breast_cancer", "wine", "iris", "digits", "heart", "mexico"])
def test_a_draft_of_a_public_table_runs(name, tmp_path, public_data):
    if name == "heart":
        frame, outcome = pd.read_csv(examples.HEART_DATA), "num"
    elif name == "mexico":
        frame, outcome = (
            pd.read_csv(public_data / "covid-mexico" / "admissions.csv")[::40],
            "died_7d",
        )
    else:
        frame, outcome = getattr(datasets, f"load_{name}")(as_frame=True).frame, "target"
    table, _ = drafted(tmp_path, frame, outcome)
    table["validation"] = {"repeats": 3, "compare": []}
    results = synthetic.run(table, {"A": frame[::2], "B": frame[1::2]}).results
    assert synthetic.metric(results, model="logistic") > 0.55


def test_the_positive_class_can_be_chosen_and_a_number_is_no_outcome(tmp_path):
    frame = synthetic.patients(200, 0)
    outcome = drafted(tmp_path, frame, "ward", positive=["ICU"])[0]["outcome"]
    assert (outcome["positive"], sorted(outcome["negative"])) == (["icu"], ["medical", "surgical"])
    with pytest.raises(InputError, match="out of scope"):
        drafted(tmp_path, frame, "age")
    with pytest.raises(InputError, match="two classes of at least 10"):
        drafted(tmp_path, frame.assign(died=frame.index < 3), "died")


def test_names_and_shapes_tell_identifiers_from_predictors(tmp_path):
    rng, rows = np.random.default_rng(0), 600
    predictors = {
        "age_of_patient": rng.integers(20, 90, rows),
        "volume_mm3": rng.normal(1.5e6, 1.5e5, rows).round(),
        "drug_name": rng.choice(["aspirin", "none"], rows),
        "vaccines_up_to_date": rng.choice(["yes", "no"], rows),
        "dipstick": rng.choice(["-", "+", "++"], rows),
        "sbp": np.where(np.arange(rows) % 10, rng.normal(130, 15, rows).round(), -999),
    }
    identifiers = {
        "pat_no": np.where(
            np.arange(rows) == 50, np.nan, np.arange(rows).clip(12) // 2 * 37 + 1000
        ),
        "encounter_id": np.arange(rows),
        "Fallnummer": rng.choice(np.arange(100_000, 999_999), rows, replace=False),
        "attending": rng.choice(["Dr A", "Dr B"], rows),
    }
    frame = synthetic.patients(rows, 0).assign(**predictors, **identifiers)
    frame.loc[:11, "ward"], frame.loc[20:22, "died"] = "leprosy", 9
    table, study_draft = drafted(tmp_path, frame, "died")
    assert list(table["features"]) == ["age", "lab", "ward", *predictors]
    assert table["outcome"] == {
        "column": "died",
        "positive": [1],
        "negative": [0],
        "unknown": "drop",
    }
    assert (table["features"]["sbp"]["missing"], "leprosy" in study_draft.text) == ([-999], False)
    assert sorted(table["features"]["dipstick"]["levels"]) == ["+", "++", "-"]


@pytest.mark.parametrize(
    "name", ["record_id", "RecordID", "case_id", "Study No.", "subject number", "redcap_record_id"]
)
def test_a_record_that_repeats_is_the_patient(tmp_path, name):
    rows = np.arange(600)
    others = {"row_id": rows, "ward_id": rows % 30, "doctor_id": rows % 40, "site_id": rows % 25}
    frame = synthetic.patients(600, 0).assign(**others, **{name: 1 + rows // 6})
    table, _ = drafted(tmp_path, frame, "died")
    assert (table["id"], list(table["features"])) == (name, ["age", "lab", "ward"])


@pytest.mark.parametrize(
    ("name", "values"),
    [("ward_id", 30), ("doctor_id", 60), ("study_site_id", 25), ("study_id", 4), ("record_no", 12)],
)
def test_a_code_that_many_patients_share_is_not_the_patient(tmp_path, name, values):
    frame = synthetic.patients(600, 0).assign(**{name: 1 + np.arange(600) % values})
    assert "id" not in drafted(tmp_path, frame, "died")[0]


def test_only_the_named_features_are_drafted_in_the_order_given(tmp_path):
    untidy().to_csv(data := tmp_path / "export.csv", index=False)
    study = tmp_path / "study.toml"
    features = "--features", " STAGE , age,", "--features", "Lab,stage"
    done = cli("init", data, "--outcome", "died", "--out", study, *features)
    assert done.returncode == 0, done.stderr
    table = tomllib.loads(study.read_text())
    assert list(table["features"]) == ["stage", "age", "lab"]
    assert table["id"] == "PatientID"
    for other in ("ward", "visit_no", "full_name", "hospital", "days_to_death", "crp", "hiv"):
        assert other not in study.read_text() + done.stdout


def test_a_column_that_is_not_named_is_not_analysed(tmp_path, monkeypatch):
    columns = []

    class RecordedColumn(drafting.Column):
        def __init__(self, *fields):
            super().__init__(*fields)
            columns.append(self)

    monkeypatch.setattr(drafting, "Column", RecordedColumn)
    drafted(tmp_path, untidy(), "died", features=["age"])
    analysed = {column.name for column in columns if {"levels", "numbers"} & vars(column).keys()}
    assert analysed == {"age", "died", "PatientID"}


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        (["weight, KG"], ["Weight, kg"]),
        (["age,Weight, kg,ward"], ["age", "Weight, kg", "ward"]),
        (['"age","Weight, kg"'], ["age", "Weight, kg"]),
        (["Weight,age"], ["Weight", "age"]),
        (["Weight", "kg"], ["Weight", "kg"]),
    ],
)
def test_a_header_with_a_comma_can_be_named(tmp_path, lists, expected):
    frame = synthetic.patients(200, 0)
    frame = frame.assign(**dict.fromkeys(("Weight, kg", "Weight", "kg"), frame.age))
    table, _ = drafted(tmp_path, frame, "died", features=lists)
    assert list(table["features"]) == expected


def test_every_wrong_name_among_the_features_is_reported_at_once(tmp_path):
    features = ["age,SMOKR,zzz, Died,patientid,hospital"]
    options = {"identifier": "PatientID", "site_column": "hospital"}
    with pytest.raises(InputError) as refusal:
        drafted(tmp_path, untidy(), "died", features=features, **options)
    assert str(refusal.value).splitlines() == [
        f'{tmp_path / "data.csv"} has no column "SMOKR". Did you mean "smoker"?',
        f'{tmp_path / "data.csv"} has no column "zzz".',
        '"Died" is the outcome. Take it out of --features.',
        '"patientid" is the identifier. Take it out of --features.',
        '"hospital" is the site column. Take it out of --features.',
    ]
    for mistyped in ("age;smoker", "age smoker"):
        with pytest.raises(InputError, match="Separate the names by commas"):
            drafted(tmp_path, untidy(), "died", features=[mistyped])
    with pytest.raises(InputError, match="names no column"):
        drafted(tmp_path, untidy(), "died", features=[" ,"])


def test_a_named_feature_that_is_left_out_says_why(tmp_path):
    frame = untidy().rename(columns={"lab": "stage", "crp": "smoker"})
    features = ["age,admitted,stage,PatientID"]
    table, study = drafted(tmp_path, frame, "died", features=features)
    assert list(table["features"]) == ["age"]
    assert '"admitted" is left out: it is a date' in study.text
    assert '"stage" is left out: two columns have that name' in study.text
    assert '"PatientID" is taken as the patients\' identifier' in study.text
    assert "smoker" not in study.text
    with pytest.raises(InputError, match=r"(?s)it is a date.*No column in --features can be"):
        drafted(tmp_path, frame, "died", features=["admitted"])


def test_a_named_feature_that_cannot_be_read_says_why(tmp_path):
    synthetic.patients(200, 0).assign(doses=[[1, 2]] * 200).to_parquet(tmp_path / "a.parquet")
    study = draft(tmp_path / "a.parquet", "died", features=["age,doses"])
    assert any(note.startswith('"doses" is left out: it holds list') for note in study.notes)


def test_a_mapped_feature_goes_by_the_studys_name(tmp_path):
    frame = synthetic.patients(200, 0).rename(columns={"age": "Alter"})
    mapping = read_mapping({"columns": {"age": "Alter"}})
    table, _ = drafted(tmp_path, frame, "died", features=["AGE"], mapping=mapping)
    assert list(table["features"]) == ["age"]
    with pytest.raises(InputError, match='The mapping renames it "age"'):
        drafted(tmp_path, frame, "died", features=["alter"], mapping=mapping)
