"""Raw records in each layout and format, bad ones, and whole studies made from them."""

import os
import re
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import psycopg
import pytest

import fedcohort
import synthetic
from fedcohort import InputError
from fedcohort.examples import synthetic_records
from fedcohort_client.cohort.build import build
from fedcohort_client.cohort.codes import ccs_category
from fedcohort_client.cohort.layouts import OMOP
from histories import random_histories
from processes import cli, free_port, write_study
from records import Records, admissions, admitted, as_mimic, as_omop, built, declared, write


def test_three_layouts_and_three_formats_give_the_same_cohort(tmp_path):
    frames = random_histories(200, seed=2, inpatient_only=True).frames()
    cohort, trace = built(write(tmp_path / "plain", frames))
    assert len(cohort) > 10
    for folder in (
        write(tmp_path / "mimic", as_mimic(frames), ".csv.gz"),
        write(tmp_path / "omop", as_omop(frames), ".parquet"),
    ):
        for layout_table, expected in zip(built(folder), (cohort, trace), strict=True):
            pd.testing.assert_frame_equal(layout_table, expected)


def test_files_as_people_save_them(tmp_path):
    frames = random_histories(60, seed=3).frames()
    expected = built(write(tmp_path, frames))
    for name, frame in frames.items():
        text = (
            frame.iloc[:, ::-1]
            .rename(columns=str.upper)
            .to_csv(sep=";", index=False, lineterminator="\r\n")
        )
        (tmp_path / f"{name}.csv").write_bytes(f"\ufeffExport of {name}\r\n{text}\r\n".encode())
    for resaved, clean in zip(built(tmp_path), expected, strict=True):
        pd.testing.assert_frame_equal(resaved, clean)


@pytest.mark.parametrize(("title", "rows"), [("\n", "\r\n"), ("\r\n", "\n")])
def test_a_title_may_end_otherwise_than_the_rows(tmp_path, title, rows):
    frames = random_histories(60, seed=3).frames()
    expected = built(write(tmp_path, frames))
    text = frames["labs"].to_csv(index=False, lineterminator=rows)
    (tmp_path / "labs.csv").write_bytes(f"Results{title}{text}".encode())
    for titled, clean in zip(built(tmp_path), expected, strict=True):
        pd.testing.assert_frame_equal(titled, clean)


def test_line_ends_that_change_far_into_a_table_are_named(tmp_path):
    write(tmp_path, Records().diabetic("a").frames())
    header, row, *_ = (tmp_path / "labs.csv").read_text().splitlines()
    (tmp_path / "labs.csv").write_bytes((f"{header}\n" + f"{row}\n" * 999 + f"{row}\r\n").encode())
    with pytest.raises(InputError, match=r"labs\.csv .* end as on Windows"):
        built(tmp_path)


def test_an_event_in_a_table_with_no_rows_is_counted(tmp_path):
    frames = admitted("a").frames()
    frames["diagnoses"] = frames["diagnoses"][:0]
    counts = admissions(write(tmp_path, frames))[2]
    assert [n for what, n in counts.items() if re.match("diagnoses.*nobody can have", what)] == [3]


@pytest.mark.parametrize(
    "spelling", ["%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M", "%d%b%Y:%H:%M:%S"]
)
def test_other_spellings_of_dates(tmp_path, spelling):
    frames = random_histories(60, seed=3).frames()
    expected = built(write(tmp_path / "iso", frames))
    for frame in (frames[name] for name in ("encounters", "diagnoses", "labs")):
        for name in frame.columns.intersection(["date", "start", "end"]):
            frame[name] = pd.to_datetime(frame[name]).dt.strftime(spelling).str.upper()
    for respelt, clean in zip(built(write(tmp_path / "other", frames)), expected, strict=True):
        pd.testing.assert_frame_equal(respelt, clean)


def test_the_counts_of_the_mimic_demo(public_data):
    def entered(event, **events):
        entry = {
            "mask": False,
            "any": dict.fromkeys(["two_labs", "hba1c_with_glucose", "two_visits"], False),
        }
        entry["any"]["inpatient"] = {"events": [event]}
        return built(public_data / "mimic-iv-demo", entry=entry, events=events)[
            1
        ].entry_date.count()

    anywhere = entered("inpatient_diabetes", inpatient_diabetes={"primary": False})
    assert [anywhere, *map(entered, ["inpatient_diabetes", "eye", "kidney", "nerve"])] == [
        35,
        3,
        2,
        5,
        3,
    ]


def test_an_empty_cohort_has_a_full_trace_and_its_reason(public_data, tmp_path):
    (study,) = write_study(tmp_path, declared(), {})
    files = "--out", tmp_path / "cohort.csv", "--trace", tmp_path / "trace.csv"
    done = cli("cohort", study, public_data / "mimic-iv-demo", *files)
    assert (done.returncode, "is empty" in done.stdout, "by encounters" in done.stdout) == (
        0,
        True,
        True,
    )
    trace, cohort = pd.read_csv(tmp_path / "trace.csv"), pd.read_csv(tmp_path / "cohort.csv")
    assert (trace.columns.tolist(), trace.excluded_by.count()) == (
        ["patient_id", "entry_date", "excluded_by"],
        100,
    )
    assert (cohort.columns[:3].tolist(), cohort.shape) == (
        ["patient_id", "index_date", "outcome"],
        (0, 286),
    )


SINUSITIS = {
    "events": {
        "sinusitis": {"type": "diagnosis", "snomed": ["444814009"]},
        "bronchitis": {"type": "diagnosis", "snomed": ["10509002"]},
    },
    "entry": {"any": {"first": {"events": ["sinusitis"]}}},
    "outcome": {"events": ["bronchitis"]},
    "features": {
        "weight": {"type": "lab", "loinc": ["29463-7"], "units": {"kg": 1}, "range": [1, 300]}
    },
}


def synthea_table(public_data, name):
    with zipfile.ZipFile(public_data / "synthea-omop" / "Synthea27Nj_5.4.zip") as archive:
        return pd.read_csv(archive.open(f"{name.upper()}.csv"), dtype=str)


def sinusitis(source):
    built_cohort = build(synthetic.parse(declared() | {"cohort": SINUSITIS}).cohort, source)
    return built_cohort.table.to_pandas().set_index("patient_id")


def test_a_cohort_on_syntheas_snomed_codes(public_data):
    conditions, labs = (
        synthea_table(public_data, n) for n in ("condition_occurrence", "measurement")
    )
    entry, outcome = (
        conditions[conditions.condition_source_value == code]
        .groupby("person_id")
        .condition_start_date.min()
        for code in ("444814009", "10509002")
    )
    outcome = outcome.reindex(entry.index)
    kept = entry[~(outcome < entry)]
    weights = labs[
        (labs.measurement_source_value == "29463-7")
        & (labs.measurement_date < labs.person_id.map(kept))
    ]
    weights = weights.sort_values("measurement_date").groupby("person_id").value_as_number.last()
    cohort = sinusitis(public_data / "synthea-omop")
    assert cohort.index_date.astype(str).to_dict() == kept.to_dict()
    assert 0 < cohort.outcome.sum() < len(cohort)
    assert cohort.outcome.to_dict() == outcome[kept.index].notna().to_dict()
    assert cohort.weight.dropna().to_dict() == weights.astype(float).to_dict()


@pytest.fixture
def postgres():
    programs = [*Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), shutil.which("pg_ctl")]
    if not programs[0]:
        pytest.skip("needs PostgreSQL")
    user, port = "nobody" if os.geteuid() == 0 else None, free_port()
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def control(*arguments):
            command = [programs[0], "-s", "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True)

        control("initdb", "-o", "-U steward -A trust --no-sync")
        control("start", "-l", f"{folder}/log", "-o", f"-p {port} -h 127.0.0.1 -k {folder}")
        yield f"postgresql://steward@127.0.0.1:{port}/postgres"
        control("stop", "-m", "immediate")


def test_omop_in_postgresql_gives_the_cohort_of_its_files(public_data, postgres):
    with pytest.raises(InputError, match="no table person"):
        sinusitis(postgres)
    types = {"id": "bigint", "date": "date", "datetime": "timestamp", "number": "numeric"}
    with psycopg.connect(postgres) as connection:
        connection.execute("CREATE SCHEMA cdm")
        for table in (name.rstrip("?") for name in OMOP.tables):
            frame = synthea_table(public_data, table)
            texts = {"vocabulary_id", "domain_id", "concept_class_id", "relationship_id"}
            columns = (
                f"{c} {'text' if c in texts else types.get(c.split('_')[-1], 'text')}"
                for c in frame
            )
            connection.execute(f"CREATE TABLE cdm.{table} ({', '.join(columns)})")
            with connection.cursor().copy(
                f"COPY cdm.{table} FROM STDIN (FORMAT csv, HEADER)"
            ) as copy:
                copy.write(frame.to_csv(index=False))
    database_cohort = sinusitis(f"{postgres}?options=-csearch_path%3Dcdm")
    pd.testing.assert_frame_equal(database_cohort, sinusitis(public_data / "synthea-omop"))


def test_snomed_conditions_meet_icd_code_sets_through_the_vocabulary(tmp_path):
    records = Records()
    for name in ("plain", "renal"):
        records.patient(name).code(7, "x", "inpatient")
    frames = as_omop(records.code(2000, "x").frames())
    frames["condition_occurrence"]["condition_concept_id"] = [1, 1, 2]
    concepts = [(1, "SNOMED", "44054006"), (2, "SNOMED", "127013003"), (3, "SNOMED", "709044004")]
    concepts += [(4, "ICD10CM", "E11.9"), (5, "ICD10CM", "E11.21"), (6, "ICD10CM", "E11.2")]
    frames["concept"] = pd.DataFrame(
        concepts, columns=["concept_id", "vocabulary_id", "concept_code"]
    )
    maps = pd.DataFrame([(4, 1), (5, 2), (6, 1), (6, 3)], columns=["concept_id_1", "concept_id_2"])
    frames["concept_relationship"] = maps.assign(relationship_id="Maps to")
    cohort, _ = built(write(tmp_path, frames))
    assert (cohort.outcome.to_dict(), cohort.ccs_49.all()) == ({"plain": 0, "renal": 1}, True)


@pytest.mark.parametrize(
    ("table", "change", "message"),
    [
        ("labs", lambda f: None, "has no table labs"),
        ("labs", lambda f: f.drop(columns="unit"), 'labs.csv has no column "unit"'),
        (
            "labs",
            lambda f: f.assign(unit="g/L"),
            'labs.csv: 2 results of LOINC 4548-4 .* unit "g/L"',
        ),
        (
            "labs",
            lambda f: f.assign(date="01/02/03"),
            'labs.csv: 2 rows .* cannot be read.*"01/02/03"',
        ),
        (
            "encounters",
            lambda f: f.assign(end="2005-02-30"),
            "encounters.csv: .* end that cannot be read",
        ),
        ("labs", lambda f: f.assign(date="01/02/2003"), "labs.csv: .* the day or the month first"),
        ("labs", lambda f: f.assign(date=["13/02/2003", "02/13/2003"]), "and others the month"),
        ("encounters", lambda f: f.assign(kind="home"), 'encounters.csv: .* "home"'),
        ("patients", lambda f: pd.concat([f, f.assign(sex="M")]), "patients.csv: .* disagree"),
    ],
)
def test_bad_records_get_a_message_with_the_file_and_the_cause(tmp_path, table, change, message):
    frames = Records().diabetic("a").frames()
    frames[table] = change(frames[table])
    with pytest.raises(InputError, match=message):
        built(write(tmp_path, {name: frame for name, frame in frames.items() if frame is not None}))


def test_every_row_set_aside_is_counted(tmp_path):
    records = (
        Records()
        .diabetic("a")
        .lab(None)
        .lab(3, unit="g/L")
        .lab(3, value="___")
        .lab(3, "1-8")
        .code(3, "ZZZ")
    )
    records.name = "it's nobody"
    cohort = synthetic.parse(declared(unknown_units="count")).cohort
    assert build(cohort, write(tmp_path / "it's", records.lab(3).frames())).counts == {
        "patients.csv: rows": 1,
        "encounters.csv: rows": 25,
        "diagnoses.csv: rows": 1,
        "diagnoses.csv: codes with no CCS category": 1,
        "labs.csv: rows": 7,
        "labs.csv: rows of no known patient": 1,
        "labs.csv: rows with no date": 1,
        "labs.csv: results in an unknown unit": 1,
        "labs.csv: results that are not numbers": 1,
        "labs.csv: of the study's tests with no result at all "
        "(high_fasting_glucose, high_random_glucose)": 2,
        "labs.csv: results of tests that the study doesn't use": 1,
    }


@pytest.mark.parametrize("signal", [0, 1])
def test_planted_factors_are_found_and_nothing_else_is(tmp_path, signal):
    synthetic_records.write(tmp_path / "records", 20_000, sites=4, signal=signal)
    table = declared() | {"validation": {"repeats": 3, "compare": ["pooled"]}}
    results = synthetic.run(
        table, tmp_path / "records", site_column="hospital", out=tmp_path / "run"
    ).results
    z = (synthetic.estimates(results) / synthetic.estimates(results, key="std_error"))[1:]
    planted = {
        f"ccs_{ccs_category('icd10', c.replace('.', ''))}=1"
        for _, c in synthetic_records.PLANTED["kidney"]
    }
    assert set(z[z.abs() > 4].index) == (planted if signal else set())
    assert synthetic.metric(results, scope="within") == pytest.approx(
        0.7 if signal else 0.5, abs=0.04
    )
    removed = [count for site in results["attrition"].values() for count in site.values() if count]
    assert (np.array(removed) % 5 == 0).all()
    assert (tmp_path / "run" / "figures" / "class-ratios.svg").exists()
    assert fedcohort.load_model(tmp_path / "run" / "models" / "m").feature_names_in_.size == 283


def test_a_site_with_too_few_cases_leaves_before_the_roster_is_fixed(deploy, tmp_path):
    sizes = {"A": 4000, "B": 3500, "C": 300}
    deployment = deploy(
        declared() | {"validation": {"repeats": 2}}, dict.fromkeys(sizes, pd.DataFrame())
    )
    deployment.allow_two_sites()
    for seed, (site, size) in enumerate(sizes.items()):
        (tmp_path / f"{site}.csv").unlink()
        synthetic_records.write(tmp_path / f"{site}.csv", size, sites=1, seed=seed)
    assert "would be left out" in cli("check", tmp_path / "study.toml", tmp_path / "C.csv").stdout
    results = deployment.run()
    assert (list(results["sites"]), results["sites_with_too_few_cases"]) == (["A", "B"], ["C"])
    assert {entry.form for entry in deployment.audit("C")} == {"control"}
    assert "fewer than 100 cases: C" in (tmp_path / "run" / "report.html").read_text()
    simulated = fedcohort.simulate(
        tmp_path / "study.toml", {s: tmp_path / f"{s}.csv" for s in sizes}
    ).results
    assert synthetic.metric(simulated) == pytest.approx(
        synthetic.metric(simulated, arm="pooled"), abs=1e-6
    )
    np.testing.assert_allclose(
        synthetic.estimates(simulated), synthetic.estimates(results), atol=1e-6
    )
