"""Zipped tables, and files whose names say the wrong form."""

import gzip
import io
import os
import re
import signal
import subprocess
import sys
import tarfile
import tempfile
import time

import pytest

import synthetic
from exports import CLEAN, SAVERS, STUDY, digest, zip_of
from fedcohort import InputError
from fedcohort.drafting.draft import draft
from fedcohort_client.sources import read_sites
from fedcohort_client.tables import read_table, zipped

TEXT = CLEAN.to_csv(index=False).encode()


def saved(folder, name):
    SAVERS[name](folder / name)
    return (folder / name).read_bytes()


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "text.XLSX", "a.parquet", "a.sav"])
def test_a_table_zipped_on_a_mac_reads_like_the_clean_file(tmp_path, name):
    members = {
        "export/": b"",
        f"export/{name}": saved(tmp_path, name),
        "export/.DS_Store": b"\0",
        "export/~$lock.xlsx": b"\0",
        "export/README.txt": b"Exported on Monday.",
        "export/letter.pdf": b"%PDF-",
        f"__MACOSX/export/._{name}": b"\0\5\x16\7",
    }
    assert digest(zip_of(tmp_path / "Export.ZIP", members)) == digest(CLEAN)


def test_a_zipped_table_can_be_drafted_from_and_split_by_site(tmp_path):
    table = synthetic.patients(200, 0).round(3).assign(id=range(200), site=["A", "B"] * 100)
    table.to_csv(plain := tmp_path / "a.csv", index=False)
    packed = zip_of(tmp_path / "a.zip", {"../../a.csv": plain.read_bytes()})
    assert draft(packed, "died").text == draft(plain, "died").text
    assert [len(rows) for rows in read_sites(STUDY, packed, "site").values()] == [100, 100]


def test_a_message_names_the_zip_and_not_the_temporary_file(tmp_path):
    packed = zip_of(tmp_path / "a.zip", {"b.csv": TEXT + b"1,2\n"})
    with pytest.raises(InputError, match=re.escape(f"{packed}/b.csv, row 42")):
        digest(packed)


@pytest.mark.parametrize(
    ("names", "is_table"),
    [
        (["a.txt"], True),
        (["export\\a.csv", "export\\._a.csv"], True),
        (["Patient.ndjson"], False),
        (["Patient.ndjson.gz", "manifest.csv"], False),
        (["patients.csv", "labs.csv.gz"], False),
    ],
)
def test_a_zip_of_records_is_not_a_table(tmp_path, names, is_table):
    packed = zip_of(tmp_path / "a.zip", dict.fromkeys(names, TEXT))
    assert zipped.holds_one_table(packed) == is_table


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.csv", "b.txt"], "holds 2 tables: a.csv, b.txt"),
        (["a.pdf"], "holds no table. It has a.pdf"),
        ([], "no files"),
    ],
)
def test_a_zip_without_exactly_one_table_says_what_it_holds(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        read_table(zip_of(tmp_path / "a.zip", dict.fromkeys(names, TEXT)), ["age"])


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [(8, 1, "has a password"), (10, 9, "compressed in a way"), (25, 0, "damaged")],
    ids=["encrypted", "deflate64", "understated size"],
)
def test_a_zip_that_cannot_be_unpacked_says_why(tmp_path, offset, value, message):
    content = bytearray(zip_of(packed := tmp_path / "a.zip", {"a.csv": TEXT}).read_bytes())
    content[content.rindex(b"PK\1\2") + offset] = value
    packed.write_bytes(content)
    with pytest.raises(InputError, match=message):
        digest(packed)


def test_a_zip_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(zipped, "MAX_UNPACKED", len(TEXT) - 1)
    with pytest.raises(InputError, match="limit"):
        digest(zip_of(tmp_path / "a.zip", {"a.csv": TEXT}))


def test_nothing_unpacked_outlives_a_read_or_a_kill(tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    digest(packed := zip_of(tmp_path / "a.zip", {"a.csv": TEXT}))
    assert not any(temporary.iterdir())
    script = (
        "import os, pathlib, sys\n"
        "from fedcohort_client.tables import delimited, read_table\n"
        "delimited.read = lambda *_: os.kill(os.getpid(), 9)\n"
        "read_table(pathlib.Path(sys.argv[1]), ['age'])"
    )
    environment = os.environ | {"TMPDIR": str(temporary)}
    done = subprocess.run([sys.executable, "-c", script, packed], env=environment)
    assert done.returncode == -signal.SIGKILL
    deadline = time.monotonic() + 10
    while any(temporary.iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("misnomer", ["export.csv", "export", "export.xls", "export.zip"])
@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.csv.gz", "a.sav", "a.dta", "a.xpt"])
def test_a_misnamed_table_is_told_its_suffix(tmp_path, name, misnomer):
    (path := tmp_path / misnomer).write_bytes(saved(tmp_path, name))
    with pytest.raises(InputError, match=rf"End its name with \.{name.split('.')[-1]}\."):
        digest(path)


def test_other_archives_are_named(tmp_path):
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w") as archive:
        (member := tarfile.TarInfo("a.csv")).size = len(TEXT)
        archive.addfile(member, io.BytesIO(TEXT))
    for name, content, message in [
        ("a.7z", b"7z\xbc\xaf\x27\x1c\0\4", "7-Zip archive"),
        ("a.zip", b"Rar!\x1a\x07\1\0", "RAR archive"),
        ("a.tar", tar.getvalue(), "tar archive"),
        ("a.tar.gz", gzip.compress(tar.getvalue()), "not text. Unpack it"),
        ("a.xlsx.gz", gzip.compress(saved(tmp_path, "a.xlsx")), "not text. Unpack it"),
        ("a.csv", zip_of(tmp_path / "b.zip", {"a.csv": TEXT}).read_bytes(), "with .zip"),
        ("text.zip", TEXT, "is not a zip file"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=message):
            digest(tmp_path / name)


def test_gzip_is_known_in_capitals(tmp_path):
    (path := tmp_path / "EXPORT.CSV.GZ").write_bytes(gzip.compress(TEXT))
    assert digest(path) == digest(CLEAN)


def test_clients_take_part_with_zipped_tables(deploy, tmp_path):
    sites = synthetic.hospitals((200, 150))
    deployment = deploy(synthetic.study(), sites)
    parties = [deployment.server()]
    for name in sites:
        packed = zip_of(tmp_path / f"{name}.zip", {"a.csv": (tmp_path / f"{name}.csv").read_text()})
        (tmp_path / f"{name}.csv").unlink()
        parties.append(deployment.client(name, "--data", packed))
    for party in parties:
        party.ends(0)
    assert deployment.results()["sites"]["B"]["rows"] == 150
