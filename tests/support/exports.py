"""One small table, and the forms in which people save it."""

import gzip
import zipfile

import numpy as np
import pandas as pd
import pyreadstat

import synthetic
from fedcohort_client.sources import read_rows
from fedcohort_client.tables.mapping import read_mapping

STUDY = synthetic.parse(synthetic.study(id="id"))
CLEAN = synthetic.patients(40, 0).round(3).assign(id=[f"{at // 2:03}" for at in range(40)])
CLEAN.loc[3, ["lab", "ward"]] = np.nan
WARDS = {1: "medical", 2: "surgical", 3: "icu"}
CODED = CLEAN.assign(ward=CLEAN.ward.map({name: code for code, name in WARDS.items()}))
UNTIDY = CLEAN.assign(note="x").reindex([0, -1, *range(1, 40), -2]).iloc[:, ::-1]
UNTIDY = UNTIDY.rename(columns=str.upper)


def digest(source, study=STUDY, **mapping):
    return read_rows(study, source, mapping=read_mapping(mapping)).digest


def two_sheets(path, first):
    with pd.ExcelWriter(path, engine="openpyxl") as book:
        first.to_excel(book, sheet_name="Notes", index=False)
        UNTIDY.to_excel(book, sheet_name="Data", index=False, startrow=3, startcol=2)
        book.sheets["Data"]["B2"] = "Age"


SAVERS = {
    "a.xlsx": lambda path: two_sheets(path, pd.DataFrame({"age": ["in years"]})),
    "text.XLSX": lambda path: CLEAN.map(
        lambda c: "" if c != c else f" {c} ".replace(".", ",")
    ).to_excel(path, engine="openpyxl"),
    "a.parquet": UNTIDY.to_parquet,
    "typed.parquet": CLEAN.astype(
        {"lab": "f4", "age": "f4", "ward": "category", "died": bool}
    ).to_parquet,
    "a.xpt": lambda path: pyreadstat.write_xport(UNTIDY, path),
    "a.sav": lambda path: pyreadstat.write_sav(UNTIDY, path),
    "labels.sav": lambda path: pyreadstat.write_sav(
        CODED, path, variable_value_labels={"ward": WARDS, "died": {0: "No", 1: "Yes"}}
    ),
    "declared.sav": lambda path: pyreadstat.write_sav(
        CLEAN.fillna({"lab": -9}), path, missing_ranges={"lab": [-9]}
    ),
    "a.dta": lambda path: pyreadstat.write_dta(UNTIDY, path),
    "labels.dta": lambda path: CLEAN.astype({"lab": "f4", "ward": "category"}).to_stata(path),
    "a.csv.gz": lambda path: path.write_bytes(gzip.compress(UNTIDY.to_csv(index=False).encode())),
    "a.csv": lambda path: UNTIDY.to_csv(path, sep=";", decimal=",", index=False),
}


def zip_of(path, members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path
