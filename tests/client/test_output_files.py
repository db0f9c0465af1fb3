"""What `predict` and `cohort` write is what the file's suffix says, and keeps its identifiers."""

import datetime

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

import fedcohort
import synthetic
from fedcohort import InputError
from fedcohort_client import output_formats
from fedcohort_client.table_output import require_writable, write_table

PATIENTS = synthetic.patients(4, 0).round(3)
IDENTIFIERS = ["007", "1e3", "a,b", "c\td"]
AS_TEXT = {"dtype": {"patient_id": str}}
READERS = {
    "risks": lambda path: pd.read_csv(path, **AS_TEXT),
    "risks.v2.CSV": lambda path: pd.read_csv(path, **AS_TEXT),
    "risks.tsv": lambda path: pd.read_csv(path, sep="\t", **AS_TEXT),
    "risks.csv.gz": lambda path: pd.read_csv(path, **AS_TEXT),
    "risks.parquet": pd.read_parquet,
    "risks.xlsx": lambda path: pd.read_excel(path, engine="openpyxl", **AS_TEXT),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    sites = {
        n: site_rows.assign(patient_id=range(len(site_rows)))
        for n, site_rows in synthetic.hospitals().items()
    }
    synthetic.run(synthetic.study({"m": synthetic.LOGISTIC}, id="patient_id"), sites, out=out)
    return out / "models" / "m"


@pytest.mark.parametrize("name", READERS)
def test_risks_are_written_as_the_suffix_says(folder, tmp_path, name):
    model = fedcohort.load_model(folder)
    model.write_predictions(PATIENTS.assign(patient_id=IDENTIFIERS), tmp_path / name)
    written = READERS[name](tmp_path / name)
    assert written.patient_id.tolist() == IDENTIFIERS
    assert written.risk.tolist() == pytest.approx(model.risk(PATIENTS), abs=1e-15)


def test_a_workbook_keeps_text_as_text_and_long_numbers_whole(tmp_path):
    texts = ["=1+1", "{=A1}", "#N/A", "https://example.org", "<r>a</r>", " 07 "]
    day = datetime.date(2020, 3, 1)
    table = pa.table({"=id": texts, "long": [2**60 + 1] * 6, "day": [day, None] * 3, "n": range(6)})
    write_table(tmp_path / "a.xlsx", table)
    text, long, days, counts = openpyxl.load_workbook(tmp_path / "a.xlsx").active.columns
    assert [(cell.value, cell.data_type) for cell in text] == [(t, "s") for t in ["=id", *texts]]
    assert long[1].value == str(2**60 + 1)
    assert (days[1].value.date(), days[2].value, counts[6].value) == (day, None, 5)


def test_what_a_workbook_cannot_hold_is_refused(tmp_path):
    with pytest.raises(InputError, match="1,048,575 rows"):
        write_table(tmp_path / "a.xlsx", pa.table({"a": pa.nulls(2**20)}))
    with pytest.raises(InputError, match='Row 1 of "a" is longer'):
        write_table(
            tmp_path / "a.xlsx", pa.table({"a": ["x" * (output_formats.MAX_CELL_LENGTH + 1)]})
        )
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.xls", "a.sav", "a.json", "a.zip", "a.parquet.gz"])
def test_another_suffix_is_refused_before_the_data_is_read(folder, tmp_path, name):
    with pytest.raises(InputError, match="a table is not written as"):
        fedcohort.load_model(folder).write_predictions(tmp_path / "absent.csv", tmp_path / name)


def test_a_folder_is_refused_as_the_output(tmp_path):
    with pytest.raises(InputError, match="is a folder"):
        require_writable(tmp_path, "postgresql://")


@pytest.mark.parametrize("header", ["Patient ID", "PatientID", "patient-id", "patient.id"])
def test_an_identifier_with_other_punctuation_is_kept(folder, tmp_path, caplog, header):
    PATIENTS.assign(**{header: IDENTIFIERS}).to_csv(tmp_path / "in.csv", index=False)
    fedcohort.load_model(folder).write_predictions(tmp_path / "in.csv", tmp_path / "risks")
    assert READERS["risks"](tmp_path / "risks").patient_id.tolist() == IDENTIFIERS
    assert not caplog.text


@pytest.mark.parametrize(
    ("headers", "advice"),
    [
        (["PAT_ID"], 'Is it "PAT_ID"?'),
        (["Patient ID", "PatientID"], "Is it"),
        (["MRN"], "A mapping can give its name"),
    ],
)
def test_a_doubtful_identifier_is_left_out_with_a_warning(
    folder, tmp_path, caplog, headers, advice
):
    frame = PATIENTS.assign(**dict.fromkeys(headers, IDENTIFIERS))
    fedcohort.load_model(folder).write_predictions(frame, tmp_path / "risks.csv")
    assert pd.read_csv(tmp_path / "risks.csv").columns.tolist() == ["risk"]
    assert 'no column "patient_id"' in caplog.text
    assert advice in caplog.text
    caplog.clear()
    for column in (headers[0], {"absent": True}):
        mapped = fedcohort.load_model(folder, {"columns": {"patient_id": column}})
        mapped.write_predictions(frame, tmp_path / "risks.csv")
    assert not caplog.text
