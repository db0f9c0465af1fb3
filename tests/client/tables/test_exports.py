"""Every form of export, and a site's mapping, against the clean file."""

import io
import json
import re
import tomllib
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import fedcohort
import synthetic
from exports import CLEAN, SAVERS, STUDY, digest, two_sheets
from fedcohort import InputError, examples
from fedcohort_client.sources import read_rows
from fedcohort_client.tables import table as limits
from fedcohort_client.tables import workbook
from fedcohort_client.tables.mapping import read_mapping
from places import ROOT
from processes import cli, write_study


@pytest.mark.parametrize("name", SAVERS)
def test_each_form_reads_like_the_clean_file(tmp_path, name):
    CLEAN.to_csv(tmp_path / "clean.csv", index=False)
    SAVERS[name](tmp_path / name)
    assert digest(tmp_path / name) == digest(tmp_path / "clean.csv") == digest(CLEAN)


@pytest.mark.parametrize(
    "suffix", ["xlsx", "xls", "parquet", "sas7bdat", "xpt", "sav", "dta", "gz"]
)
def test_a_damaged_file_is_named(tmp_path, suffix):
    (path := tmp_path / f"export.{suffix}").write_bytes(bytes(range(256)) * 9)
    with pytest.raises(InputError, match=re.escape(str(path))):
        digest(path)


def test_what_is_ambiguous_says_why_and_a_mapping_settles_it(tmp_path):
    two_sheets(book := tmp_path / "a.xlsx", CLEAN[:5])
    with pytest.raises(InputError, match='"Notes" and "Data" both fit'):
        digest(book)
    assert digest(book, sheet="data") == digest(CLEAN)

    pyreadstat.write_sav(
        CLEAN, spss := tmp_path / "a.sav", variable_value_labels={"died": {0: "1"}}
    )
    with pytest.raises(InputError, match="one level by its code and another"):
        digest(spss)
    assert digest(spss, columns={"died": {"levels": {"0": 0, "1": 1}}}) == digest(CLEAN)

    study = synthetic.parse(synthetic.study(features={"lab": synthetic.number(0, 9999)}))
    frame = CLEAN[:2].assign(lab=["1,250", "2"])
    with pytest.raises(InputError, match="decimals or thousands"):
        digest(frame, study)
    for decimal, value in ((".", 1250), (",", 1.25)):
        assert digest(frame, study, decimal=decimal) == digest(frame.assign(lab=[value, 2]), study)
    with pytest.raises(InputError, match="text where a number belongs"):
        digest(frame.assign(lab="1,5"), study, decimal=".")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_mapping_gives_names_spellings_units_and_encoding(tmp_path, encoding):
    export = pd.DataFrame(
        {
            "Fall": CLEAN.id.astype(int),
            "Alter (Monate)": CLEAN.age * 12 - 6,
            "lab": CLEAN.lab.fillna(-99),
            "Station": CLEAN.ward.replace({"medical": "INNERE", "icu": "Intensivstätion"}).fillna(
                "k.A."
            ),
            "Status": CLEAN.died + 1,
            "age": 0,
        }
    )
    export.to_csv(path := tmp_path / "a.csv", sep="\t", index=False, encoding=encoding)
    columns = {
        "id": "fall",
        "Age": {"name": "Alter (Monate)", "multiply": 1 / 12, "add": 0.5},
        "lab": {"missing": [-99]},
        "ward": {"name": "Station", "levels": {"innere": "medical", "Intensivstätion": "icu"}},
        "died": {"name": "Status", "levels": {1: 0, 2: 1}},
    }
    mapping = {"encoding": encoding, "missing": ["k.A."], "id_digits": 3, "columns": columns}
    mapped, clean = read_rows(STUDY, path, mapping=read_mapping(mapping)), read_rows(STUDY, CLEAN)
    np.testing.assert_allclose(mapped.values, clean.values)
    np.testing.assert_array_equal([mapped.outcome, mapped.patient], [clean.outcome, clean.patient])
    with pytest.raises(InputError, match="encoding"):
        digest(path, columns=columns)


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"columns": {"labs": {"multiply": 18}}}, 'Did you mean "lab"'),
        ({"columns": {"Alter": "age"}}, "study's name goes on the left"),
        ({"columns": {"age": "Alter"}}, 'no column "Alter"'),
        ({"columns": {"age": {"factor": 2}}}, 'unknown key "factor"'),
        ({"columns": {"age": "lab"}}, 'to both "age" and "lab"'),
        ({"columns": {"ward": {"multiply": 2}}}, "is not a number"),
        ({"encoding": "base64"}, "not an encoding"),
        ({"columns": {"died": {"absent": True}}}, "40 values are missing"),
    ],
)
def test_a_wrong_mapping_is_refused(mapping, message):
    with pytest.raises(InputError, match=message):
        digest(CLEAN, **mapping)


def test_the_four_original_uci_files_run_through_a_mapping_alone(public_data, tmp_path):
    page = (ROOT / "docs" / "exports.md").read_text()
    (tmp_path / "uci.toml").write_text(re.findall(r"```toml\n(.*?)```", page, re.DOTALL)[-1])
    table = tomllib.loads(examples.HEART_STUDY.read_text())
    table["models"], table["validation"] = {"m": synthetic.LOGISTIC}, {"repeats": 2}
    files = sorted((public_data / "uci-heart").glob("processed.*.data"))
    sites = [f"--site={path.suffixes[0][1:]}={path}" for path in files]
    options = ["--mapping", tmp_path / "uci.toml", "--out", tmp_path / "run"]
    done = cli("simulate", *write_study(tmp_path, table, {}), *sites, *options)
    assert done.returncode == 0, done.stderr
    mapped_results = json.loads((tmp_path / "run" / "results.json").read_text())
    tidy = synthetic.run(table, examples.HEART_DATA, site_column="hospital")
    assert [site["rows"] for site in mapped_results["sites"].values()] == [303, 294, 123, 200]
    pd.testing.assert_series_equal(
        *map(synthetic.estimates, (mapped_results, tidy.results)), atol=1e-6
    )
    model = fedcohort.load_model(tmp_path / "run" / "models" / "m", tmp_path / "uci.toml")
    expected = tidy.models["m"].risk(examples.HEART_DATA)[:303]
    np.testing.assert_allclose(model.risk(files[0]), expected, atol=1e-6)


def test_a_client_reads_the_mapping_in_its_kit(deploy, tmp_path):
    sites = synthetic.hospitals((200, 150))
    sites["B"] = sites["B"].rename(columns={"age": "years"})
    deployment = deploy(synthetic.study(), sites)
    check = ["check", tmp_path / "study.toml", tmp_path / "B.csv", "--kit", deployment.kit("B")]
    assert cli(*check).returncode == 2
    (deployment.kit("B") / "mapping.toml").write_text('[columns]\nage = "years"')
    assert cli(*check).returncode == 0
    assert deployment.run()["sites"]["B"]["rows"] == 150


def test_inputs_past_the_limits_are_refused(tmp_path, monkeypatch):
    with (huge := tmp_path / "huge.csv").open("wb") as file:
        file.truncate(limits.MAX_BYTES + 1)
    (wide := tmp_path / "wide.csv").write_text("id,age,lab,ward,died" + ",x" * limits.MAX_COLUMNS)
    monkeypatch.setattr(workbook, "MAX_UNPACKED", 1000)
    with zipfile.ZipFile(packed := tmp_path / "packed.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", bytes(2000))
    monkeypatch.setattr(limits, "MAX_CELLS", 100)
    for name in ("a.parquet", "a.csv.gz", "a.sav"):
        SAVERS[name](tmp_path / name)
    for path in (huge, wide, packed, *tmp_path.glob("a.*")):
        with pytest.raises(InputError, match="limit"):
            digest(path)


def test_rows_with_an_unknown_outcome_can_be_dropped():
    table = synthetic.study()
    table["outcome"]["unknown"] = "drop"
    text = "age,lab,ward,died\n1,,icu,1\n2,0,icu,\n3,0,icu,lost\n4,0,icu,0\n"
    rows = read_rows(synthetic.parse(table), pd.read_csv(io.StringIO(text)))
    assert (rows.values[:, 0].tolist(), rows.excluded) == ([1, 4], 2)


def test_a_decimal_mark_applies_to_text_and_not_to_stored_numbers(tmp_path):
    frame = CLEAN.assign(lab=1.125)
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    frame.assign(lab=Decimal("1.125")).to_parquet(tmp_path / "a.parquet")
    for source in (*tmp_path.iterdir(), frame.astype(object)):
        assert digest(source, decimal=",") == digest(frame)


def test_other_columns_settle_a_mark_or_put_it_in_doubt():
    study = synthetic.parse(synthetic.study(features={"lab": synthetic.number(0, 9999)}))
    frame = CLEAN[:2].assign(age=["62,5", "70"])
    assert digest(frame.assign(lab="2,624"), study) == digest(frame.assign(lab=2.624), study)
    with pytest.raises(InputError, match="decimals or thousands"):
        digest(frame.assign(lab="2.624"), study)


def test_merged_cells_fill_their_rows_and_bare_formulas_are_refused(tmp_path):
    frame = CLEAN.assign(ward=["icu"] * 10 + ["medical"] * 30)
    with pd.ExcelWriter(path := tmp_path / "a.xlsx", engine="openpyxl") as book:
        frame.to_excel(book, index=False, startrow=1, startcol=1)
        book.sheets["Sheet1"].merge_cells("D3:D12")
    assert digest(path) == digest(frame)
    frame.assign(lab="=1+1").to_excel(path, index=False, engine="openpyxl")
    with pytest.raises(InputError, match="never worked out"):
        digest(path)


def test_a_broken_header_spaced_quotes_and_a_footer(tmp_path):
    text = (
        CLEAN.assign(**{"a\nnote": "x"}).to_csv(index=False, quoting=1).replace('","', '", "', 400)
    )
    header = '"age","lab","ward","died","id","a\nnote"'
    text = header + text[text.index('note"') + 5 :]
    (path := tmp_path / "a.csv").write_text(text + "Total,1,,9,,\n\n(40 rows affected)\n")
    with pytest.raises(InputError, match="footer"):
        digest(path)
    assert digest(path, footer=2) == digest(CLEAN)
    path.write_text(text.replace('\n"', '\nstray\n"', 1))
    with pytest.raises(InputError, match="it has 1 cells"):
        digest(path, footer=2)
