"""A column that the study doesn't use cannot break a read, and one that it uses says why not."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pyreadstat
import pytest

import synthetic
from exports import CLEAN, digest
from fedcohort import InputError
from fedcohort.drafting.draft import draft
from fedcohort_client.tables import read_table

# Its empty row makes a reader look at the unused columns.
GAPPED = CLEAN.reindex([0, -1, *range(1, 40)]).reset_index(drop=True)


def extra(value, frame):
    return frame.assign(extra=frame.id.map(lambda _: value, na_action="ignore"))


def far_date(write, date_format, days=1e15):
    return lambda path, frame: write(
        extra(days, frame), path, variable_format={"extra": date_format}
    )


def bad_text(write):
    def save(path, frame):
        write(extra("Muller", frame), path)
        path.write_bytes(path.read_bytes().replace(b"Muller", "Müller".encode("cp1252")))

    return save


def parquet_with(cells):
    def save(path, frame):
        column = cells.take(pa.array(np.zeros(len(frame), int), mask=frame.id.isna().to_numpy()))
        table = pa.Table.from_pandas(frame, preserve_index=False).append_column("extra", column)
        pyarrow.parquet.write_table(table, path)

    return save


def damaged_parquet(path, frame):
    extra("text", frame).to_parquet(path, index=False)
    chunk = pyarrow.parquet.read_metadata(path).row_group(0).column(len(frame.columns))
    with path.open("r+b") as file:
        file.seek(chunk.data_page_offset)
        file.write(b"\xff" * 12)


FAULTS = {
    "date.dta": (far_date(pyreadstat.write_dta, "%td", 3e6), "years 1 to 9999"),
    "date.sav": (far_date(pyreadstat.write_sav, "DATE11"), "years 1 to 9999"),
    "date.xpt": (far_date(pyreadstat.write_xport, "DATE9"), "years 1 to 9999"),
    "text.dta": (bad_text(pyreadstat.write_dta), "encoding"),
    "text.sav": (bad_text(pyreadstat.write_sav), "encoding"),
    "text.xpt": (bad_text(pyreadstat.write_xport), "encoding"),
    "text.parquet": (parquet_with(pa.array([b"M\xfcller"]).view(pa.string())), "not UTF-8"),
    "list.parquet": (parquet_with(pa.array([[1, 2]])), "not numbers or text"),
    "damaged.parquet": (damaged_parquet, "cannot be read"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_column_matters_only_if_it_is_used(tmp_path, name):
    save, message = FAULTS[name]
    save(path := tmp_path / name, GAPPED)
    assert digest(path) == digest(CLEAN)
    with pytest.raises(InputError, match=f'{name}, column "extra": .*{message}'):
        read_table(path, ["age", "extra", "died"])


@pytest.mark.parametrize("name", ["date.dta", "list.parquet"])
def test_a_draft_leaves_out_a_faulty_column_and_says_so(tmp_path, caplog, name):
    FAULTS[name][0](tmp_path / name, synthetic.patients(200, 0).assign(id=range(200)))
    assert "extra" not in draft(tmp_path / name, "died").text
    assert 'column "extra"' in caplog.text


def test_text_in_another_encoding_matters_only_if_it_is_used(tmp_path):
    frame = extra("Müller", GAPPED).assign(Größe="")
    frame.to_csv(path := tmp_path / "a.csv", index=False, encoding="cp1252")
    assert digest(path) == digest(CLEAN)
    for column in ("extra", "Größe"):
        with pytest.raises(InputError, match="not UTF-8"):
            read_table(path, ["age", column])


@pytest.mark.parametrize("suffix", ["csv", "parquet", "dta"])
def test_a_row_with_only_an_unused_cell_is_still_a_patient(tmp_path, suffix):
    frame = pd.DataFrame({"age": [50, None, None], "note": ["a", " ", "b"]})
    write = {"csv": frame.to_csv, "parquet": frame.to_parquet}.get(suffix)
    path = tmp_path / f"a.{suffix}"
    write(path, index=False) if write else pyreadstat.write_dta(frame, path)
    assert len(read_table(path, ["age"]).lines) == 2


def test_a_duration_too_large_to_hold_is_named(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx", engine="openpyxl") as book:
        CLEAN.assign(age=1.7e9).to_excel(book, index=False)
        book.sheets["Sheet1"]["A2"].number_format = "[h]:mm"
    with pytest.raises(InputError, match="formatted as a duration"):
        digest(path)
