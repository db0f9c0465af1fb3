"""Each layout's own conventions, and what is refused or counted in a broken export."""

import logging

import pandas as pd
import pytest

import synthetic
from fedcohort import InputError
from fedcohort_client.cohort.codes import ccs_category
from fedcohort_client.hospital import _watched
from fedcohort_client.sources import read_rows
from processes import cli, write_study
from records import (
    ADMISSIONS,
    Records,
    admissions,
    admitted,
    as_mimic,
    as_omop,
    built,
    declared,
    write,
)


def omop(folder, records, **changes):
    """changes: for each table, a frame, or the columns to assign."""
    frames = as_omop(records.frames())
    for table, change in changes.items():
        frames[table] = frames[table].assign(**change) if isinstance(change, dict) else change
    return write(folder, frames)


def test_a_time_of_midnight_means_that_day(tmp_path):
    records = admitted("a").code(0, "E11.9").lab(0, "2160-0", 2, "mg/dL")
    records.patient("b", visits=0).visit(0.5, "inpatient", 10).code(-1, "E11.9").lab(
        -1, "2160-0", 2, "mg/dL"
    )
    cohort, _, _ = admissions(omop(tmp_path, records))
    assert cohort[["before", "diabetes", "creatinine"]].fillna(0).to_numpy().tolist() == [
        [0, 1, 2],
        [1, 1, 0],
    ]


@pytest.mark.parametrize("spelling", ["2005-03-03 {} {}", "2005/03/03 {} {}"])
def test_a_twelve_hour_clock_after_a_year_first_date(tmp_path, spelling):
    frames = admitted("a").lab(1, "2160-0", 1, "mg/dL").lab(1, "2160-0", 2, "mg/dL").frames()
    frames["labs"]["date"] = [spelling.format("12:30:00", "AM"), spelling.format("7:30", "pm")]
    assert admissions(write(tmp_path, frames), index={"hours": 48})[0].creatinine.tolist() == [1]


@pytest.mark.parametrize("never", ["2099-12-31", "9999-12-31 00:00:00"])
def test_an_end_that_stands_for_never_is_no_follow_up(tmp_path, never):
    frames = admitted("a").frames()
    frames["encounters"]["end"] = frames["patients"]["death_date"] = never
    assert admissions(write(tmp_path, frames))[1] == {"a": "follow_up"}


@pytest.mark.parametrize("layout", [lambda frames: frames, as_omop])
@pytest.mark.parametrize("cell", ["I10;E11.9", "N08.3* E11.2+", "E11.9 G"])
def test_several_codes_in_a_cell(tmp_path, layout, cell):
    folder = write(tmp_path, layout(admitted("a").code(-5, cell).frames()))
    assert admissions(folder)[0].before.tolist() == [1]


def test_unknown_words_are_shown_and_a_mapping_respells_them(tmp_path):
    records = Records()
    for result in ("POS", "RNA found", "neg"):
        records.patient(result, visits=0).visit(0.5, "inpatient", 10).lab(
            1, "94500-6", result, None
        )
    events = ADMISSIONS["events"] | {
        "high": {"type": "lab", "loinc": ["94500-6"], "equals": ["detected"]}
    }
    cohort, _, counts = admissions(write(tmp_path, records.frames()), events=events)
    assert cohort.high.tolist() == [1, 0, 0]
    assert [number for what, number in counts.items() if 'such as "rna found" ' in what] == [1]
    cohort, _, _ = admissions(tmp_path, {"results": {"RNA found": "positive"}}, events=events)
    assert cohort.high.tolist() == [1, 1, 0]


def test_a_stays_own_diagnosis_is_never_its_history(tmp_path):
    folder = omop(
        tmp_path,
        admitted("a").code(-40, "E11.9"),
        condition_occurrence={"visit_occurrence_id": 0.0},
    )
    assert admissions(folder)[0].loc["a", ["before", "diabetes"]].tolist() == [0, 1]


def test_a_date_outranks_a_datetime_that_disagrees(tmp_path):
    times = {"measurement_date": "2005-03-02", "measurement_datetime": "1970-01-01 09:00:00"}
    cohort, _, counts = admissions(
        omop(tmp_path, admitted("a").lab(1, "2160-0", 2, "mg/dL"), measurement=times)
    )
    assert cohort.creatinine.tolist() == [2]
    assert (
        counts["measurement.csv: rows whose date and datetime disagree, which go by the date"] == 1
    )


def test_visits_roll_up_and_the_unknown_are_counted(tmp_path):
    family = pd.DataFrame({"ancestor_concept_id": [9201, 9202], "descendant_concept_id": [77, 88]})
    visits = {"visit_concept_id": [32037.0, 77, 88, 0]}
    cohort, _, counts = admissions(
        omop(tmp_path, admitted(*"abcd"), visit_occurrence=visits, concept_ancestor=family)
    )
    assert cohort.index.tolist() == ["a", "b"]
    assert counts["visit_occurrence.csv: visits of unknown kind"] == 1
    with pytest.raises(InputError, match="no visit is known to be inpatient"):
        admissions(omop(tmp_path, admitted("a"), visit_occurrence={"visit_concept_id": 0}))


def test_a_patient_still_in_hospital_is_followed_but_not_discharged(tmp_path):
    visits = {
        "visit_type_concept_id": [32220, 32220, 32817],
        "visit_end_date": ["2005-03-04", "2005-03-09", "2005-03-04"],
    }
    assert admissions(omop(tmp_path, admitted(*"abc"), visit_occurrence=visits))[1] == {
        "a": "follow_up"
    }


def test_observation_periods_bound_follow_up(tmp_path):
    records = admitted("enrolled", "joined", "no period", "gap").visit(400)
    periods = pd.DataFrame(
        [
            ("enrolled", "2004-01-01", "2006-01-01"),
            ("joined", "2004-01-01", "2005-03-31"),
            ("joined", "2005-04-01", "2006-01-01"),
            ("gap", "2004-01-01", "2005-03-31"),
            ("gap", "2006-01-01", "2007-01-01"),
        ],
        columns=["person_id", "observation_period_start_date", "observation_period_end_date"],
    )
    outcome = {"events": ["death"], "horizon_days": 90}
    _, excluded, _ = admissions(
        omop(tmp_path, records, observation_period=periods), outcome=outcome
    )
    assert excluded == {"gap": "follow_up", "no period": "follow_up"}


@pytest.mark.parametrize("layout", [lambda frames: frames, as_omop, as_mimic])
def test_a_limit_meets_a_threshold_only_if_all_its_values_do(tmp_path, layout):
    expected = {
        ">15": [1, 0],
        ">=4": [1, 0],
        "<4": [0, 0],
        ">3": [0, 0],
        "<0.5": [0, 1],
        "<=0.5": [0, 0],
    }
    records = Records()
    for result in expected:
        records.patient(result, visits=0).visit(0.5, "inpatient", 10).lab(
            1, "2160-0", result, "mg/dL"
        )
    cohort, _, counts = admissions(write(tmp_path, layout(records.frames())))
    assert cohort[["high", "low"]].T.to_dict("list") == expected
    assert cohort.creatinine[">15"] == 15
    assert any("may or may not meet" in what for what in counts)


def test_a_coded_result_keeps_its_number(tmp_path):
    records = admitted("a").lab(1, "2160-0", 5, "mg/dL")
    cohort, _, _ = admissions(omop(tmp_path, records, measurement={"value_as_concept_id": 9191}))
    assert cohort.creatinine.tolist() == [5]


def test_a_diagnosis_with_no_visit_is_of_the_stay_that_covers_it(tmp_path):
    records = (
        admitted("a")
        .code(1, "I50.9")
        .patient("b", visits=0)
        .visit(0.5, "inpatient", 10)
        .code(-9, "I50.9")
    )
    assert admissions(omop(tmp_path, records))[0].failure.to_dict() == {"a": 1, "b": 0}


def test_athenas_vocabulary_is_unquoted(tmp_path):
    folder = omop(
        tmp_path,
        admitted("a").code(-5, "local"),
        condition_occurrence={"condition_source_concept_id": 2},
    )
    names = ['"Brittle" diabetes', '"Sugar', 'tube of 5"']
    lines = [f"{at}\t{name}\tICD10CM\tE11.{at}" for at, name in enumerate(names)]
    (folder / "CONCEPT.csv").write_text(
        "\n".join(["concept_id\tconcept_name\tvocabulary_id\tconcept_code", *lines])
    )
    assert admissions(folder)[0].before.tolist() == [1]


@pytest.mark.parametrize(
    ("codes", "is_diabetes"),
    [(["E119"], 1), (["E14.9"], 1), (["E149"], 1), (["E0890", "I10"], 1), (["E8859", "4019"], 0)],
)
def test_icd_10_before_the_united_states_took_it_up(tmp_path, codes, is_diabetes):
    records = admitted("a")
    for code in codes:
        records.code(-5, code)
    assert admissions(omop(tmp_path, records))[0].before.tolist() == [is_diabetes]


@pytest.mark.parametrize(("beside", "has_it"), [("4019", 0), ("I10", 1)])
def test_a_code_of_either_system_goes_by_its_neighbours(tmp_path, beside, has_it):
    events = ADMISSIONS["events"] | {"diabetes": {"type": "diagnosis", "icd10": ["E88"]}}
    folder = omop(tmp_path, admitted("a").code(-5, "E889").code(-6, beside))
    assert admissions(folder, events=events)[0].before.tolist() == [has_it]


def test_whos_unspecified_diabetes_is_in_the_presets_but_not_in_type_2(tmp_path):
    records = Records().patient("a").code(7, "E14.9", "inpatient").code(2000, "E14.2")
    assert built(write(tmp_path, records.frames()))[0].outcome.tolist() == [1]
    events = ADMISSIONS["events"] | {"diabetes": {"type": "diagnosis", "icd10": ["E11"]}}
    folder = write(tmp_path, admitted("a").code(-5, "E14.9").frames())
    assert admissions(folder, events=events)[0].before.tolist() == [0]
    assert [ccs_category("icd10", code) for code in ("E149", "E142", "J459")] == [49, 50, 128]


def test_icd_9_codes_that_lost_their_zeros(tmp_path):
    records = admitted("a").code(-5, "18.82")
    assert admissions(write(tmp_path, records.frames()))[0].cancer.tolist() == [0]
    with pytest.raises(InputError, match='"42" have lost their leading zeros'):
        admissions(write(tmp_path, records.code(-5, "42").code(-5, "1882").frames()))


def test_mimics_deaths_in_hospital(tmp_path):
    frames = as_mimic(admitted(*"abcd").frames())
    frames["patients"]["dod"] = ["2005-03-02", None, None, None]
    frames["admissions"]["deathtime"] = ["2005-03-02 13:00:00", "2005-03-05 09:00:00", None, None]
    frames["admissions"]["hospital_expire_flag"] = [1, 1, 1, 0]
    frames["admissions"].loc[2, "dischtime"] = "2005-03-06 09:00:00"
    cohort, excluded, _ = admissions(write(tmp_path, frames))
    assert (cohort.outcome.to_dict(), excluded) == (
        {"b": 1, "c": 1, "d": 0},
        {"a": "earlier_outcome"},
    )


def test_contradictory_dates_are_counted_and_left_out(tmp_path):
    records = admitted("once", "twice", "seen later", died=4).visit(400)
    records.patient("unborn", born="2009-01-01", visits=0).visit(0.5, "inpatient", 10)
    records.rows["patients"].append(("twice", "1950-01-01", "F", "2007-01-01"))
    cohort, excluded, counts = admissions(write(tmp_path, records.frames()))
    assert cohort.outcome.to_dict() == {"once": 1}
    assert set(excluded.values()) == {"contradictory_dates"}
    assert [number for what, number in counts.items() if what.startswith("patients w")] == [1, 2]


@pytest.mark.parametrize(
    ("loinc", "feature", "value", "unit", "expected"),
    [
        ("1742-6", "alt", 40, "[U]/L", 40),
        ("1742-6", "alt", 40, "[iU]/L", 40),
        ("1742-6", "alt", 0.5, "ukat/L", 30),
        ("2823-3", "potassium", 4, "10*-3.eq/L", 4),
        ("8310-5", "temperature", 98.6, "[degF]", 37),
        ("8310-5", "temperature", 37, "°C", 37),
        ("2160-0", "creatinine", 100, "\N{GREEK SMALL LETTER MU}mol/l", 1.131),
        ("2160-0", "creatinine", 0.1, "mmol/L", 1.131),
        ("2160-0", "creatinine", 1.2, "mg/100 mL", 1.2),
        ("2160-0", "creatinine", 12, "mg/L", 1.2),
        ("777-3", "platelets", 150_000, "{cells}/mm3", 150),
        ("777-3", "platelets", 150, "x10⁹/L", 150),
        ("777-3", "platelets", 150, "/nL", 150),
        ("8480-6", "systolic_pressure", 16, "kPa", 120.01),
    ],
)
def test_a_unit_of_another_spelling_or_scale(tmp_path, loinc, feature, value, unit, expected):
    records = admitted("a").lab(0.5, "94500-6", "Detected", None).lab(1, loinc, value, unit)
    cohort, _ = built(write(tmp_path, records.frames()), "covid-admission")
    assert cohort[feature].item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("unit", ["mmol/L", "mg/g", "{log_copies}", None])
def test_a_unit_that_depends_on_the_analyte_is_never_converted(tmp_path, unit):
    with pytest.raises(InputError, match=r"unknown unit .*\[units\] in a mapping"):
        built(write(tmp_path, Records().diabetic("a").lab(5, unit=unit).frames()))


def test_a_mapping_adds_units_an_encoding_and_a_decimal_mark(tmp_path):
    records = admitted("a").lab(1, "2160-0", "1,125", "mg%").lab(1, "777-3", "150", "Gpt/l")
    for name, frame in records.lab(1, "1-8", "groß", "µg").frames().items():
        frame.to_csv(tmp_path / f"{name}.csv", index=False, encoding="cp1252")
    mapping = {
        "units": {"mg%": "mg/dL", "gpt/L": {"unit": "/uL", "multiply": 1000, "loinc": ["777-3"]}}
    }
    with pytest.raises(InputError, match=r"labs\.csv is not UTF-8"):
        admissions(tmp_path, mapping)
    mapping["encoding"] = "cp1252"
    with pytest.raises(InputError, match=r'labs\.csv: .* decimals or thousands, such as "1,125"'):
        admissions(tmp_path, mapping)
    cohort, _, _ = admissions(tmp_path, mapping | {"decimal": ","})
    assert cohort.loc["a", ["creatinine", "platelets"]].tolist() == [1.125, 150_000]


@pytest.mark.parametrize(
    ("patient", "in_labs", "refusal"),
    [
        ("AB1", "ab1", None),
        ("100000", "1e+05", None),
        ("123456789012", "1.23456789012E+11", None),
        ("123456789012", "1.23457E+11", "spreadsheet has rounded"),
        ("0071", "71", "may or may not be the same patient.*id_digits = 4"),
        ("71", "MRN71", 'none of its identifiers, such as "MRN71"'),
    ],
)
def test_a_respelt_identifier_is_matched_or_refused(tmp_path, patient, in_labs, refusal):
    records = admitted(patient)
    records.name = in_labs
    write(tmp_path, records.lab(1, "2160-0", 2, "mg/dL").frames())
    if refusal:
        with pytest.raises(InputError, match=rf"labs\.csv.*{refusal}"):
            admissions(tmp_path)
    if not refusal or "id_digits" in refusal:
        cohort, _, _ = admissions(tmp_path, {"id_digits": 4} if refusal else None)
        assert cohort.creatinine.to_dict() == {patient: 2}


@pytest.mark.parametrize(
    ("line", "refusal"),
    [
        ("a,2005-03-02", r"labs\.csv, row 3: .*Columns"),
        ("a,2005-03-02,Apr-48,7,%", "turned a LOINC code into the date"),
        ('a,2005-03-02,2160-0,"7,mg/dL\na,2005-03-02,2160-0,8",mg/dL', "opens a quote"),
        (" \n,,\n,,,,", None),
    ],
)
def test_a_broken_row_is_refused_and_an_empty_one_is_not(tmp_path, line, refusal):
    folder = write(tmp_path, admitted("a").lab(1, "2160-0", 2, "mg/dL").frames())
    clean = admissions(folder)[2]
    with (folder / "labs.csv").open("a") as file:
        print(line, file=file)
    if refusal:
        with pytest.raises(InputError, match=refusal):
            admissions(folder)
    else:
        assert admissions(folder)[2] == clean


@pytest.mark.parametrize("name", ["export [1]", "export ?", "export *", "site=export 1"])
def test_a_folders_name_is_no_pattern(tmp_path, name):
    write(tmp_path / "export 1", admitted("neighbour").frames())
    assert admissions(write(tmp_path / name, admitted("a").frames()))[0].index.tolist() == ["a"]


def test_an_export_without_its_outcomes_table_is_refused(tmp_path):
    study = synthetic.parse(declared() | {"cohort": ADMISSIONS})
    for patients in ("abcdefghij", "a"):
        assert len(read_rows(study, omop(tmp_path, admitted(*patients)))) == len(patients)
        (tmp_path / "death.csv").unlink()
        with pytest.raises(InputError, match="the table death, which the export lacks"):
            read_rows(study, tmp_path)
    with pytest.raises(InputError, match=r"diagnoses\.csv, of which the export has no usable row"):
        built(write(tmp_path / "plain", admitted(*"abcdefghij").frames()))


def test_check_and_client_show_what_cohort_counts(tmp_path, caplog):
    records = admitted("a").lab(1, "2160-0", "haemolysed", "mg/dL")
    records.name = "nobody"
    folder = write(tmp_path / "records", records.lab(1).frames())
    (study,) = write_study(tmp_path, declared() | {"cohort": ADMISSIONS}, {})
    with caplog.at_level(logging.INFO, "fedcohort"):
        _watched(
            synthetic.parse(declared() | {"cohort": ADMISSIONS}), folder, "A", tmp_path, None
        )()
    shown = (
        cli("cohort", study, folder, "--out", tmp_path / "cohort.csv"),
        cli("check", study, folder),
    )
    for text in (caplog.text, *(done.stdout for done in shown)):
        assert "1 labs.csv: rows of no known patient" in text
        assert "1 labs.csv: results that are not numbers" in text
