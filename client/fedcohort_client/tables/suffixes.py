"""Lists the suffixes by which a table's form is known."""

# The module that reads each form. A file with any other suffix is delimited text.
READERS = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbook"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".sas7bdat", ".xpt", ".sav", ".zsav", ".dta"), "statistical"),
}
# Among the files of a zip, only these are taken for delimited text.
TEXT = (".csv", ".tsv", ".psv", ".tab", ".txt", ".dat", ".data", "")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
