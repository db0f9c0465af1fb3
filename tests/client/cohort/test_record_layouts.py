"""One synthetic population gives one cohort, in any layout and however it is respelt."""

import json
import random
import re
import shutil

import pandas as pd
import pytest

from fedcohort import InputError
from histories import random_histories
from records import (
    Records,
    admissions,
    admitted,
    as_fhir,
    as_mimic,
    as_omop,
    built,
    coded,
    write,
    write_fhir,
)


def population(seed, patients=60):
    """Diagnoses are made at discharge, and birthdays are on 1 January, since MIMIC has them so."""
    draw, records = random.Random(seed), Records()
    for number in range(patients):
        start, stay = draw.randrange(600) + draw.choice([0.25, 0.5]), draw.choice([0.5, 1, 3, 12])
        died = start + stay if draw.random() < 0.3 else None
        records.patient(str(1000 + number), f"{draw.randrange(1930, 1980)}-01-01", died, visits=0)
        records.visit(start, "inpatient", stay)
        for code in draw.sample(["250.00", "E11.9", "428.0", "I50.9", "018.82", "188.2"], 2):
            records.code(start + stay, code, primary=0)
            row = records.rows["diagnoses"].pop()
            records.rows["diagnoses"].append(
                (row[0], len(records.rows["encounters"]) - 1, *row[2:])
            )
        creatinine = draw.choice(["<0.3", "0.45", "1.2", "4", ">15", "<4"])
        records.lab(start + draw.choice([-2, 0.125, 1]), "2160-0", creatinine, "mg/dL")
        records.lab(start + 0.125, "777-3", str(draw.choice([950, 8224, 150000, 1250000])), "/uL")
    return records.frames()


def in_each_layout(folder, frames):
    yield write(folder / "omop", as_omop(frames), ".parquet")
    yield write(folder / "mimic", as_mimic(frames), ".csv.gz")
    yield write_fhir(folder / "fhir", as_fhir(frames))
    yield folder / shutil.make_archive(folder / "zipped", "zip", folder, "fhir")


def test_four_layouts_give_the_same_cohort(tmp_path):
    frames = population(0)
    cohort, excluded, _ = admissions(write(tmp_path / "plain", frames))
    assert (cohort.drop(columns="before").nunique() > 1).all()
    assert set(excluded.values()) == {"earlier_outcome"}
    for folder in in_each_layout(tmp_path, frames):
        layout_cohort, layout_excluded, _ = admissions(folder)
        pd.testing.assert_frame_equal(layout_cohort, cohort)
        assert layout_excluded == excluded


def test_fhir_gives_the_diabetes_cohort_of_plain_records(tmp_path):
    frames = random_histories(120, seed=4).frames()
    expected = built(write(tmp_path / "plain", frames))
    assert len(expected[0]) > 5
    for from_fhir, plain in zip(
        built(write_fhir(tmp_path / "fhir", as_fhir(frames))), expected, strict=True
    ):
        pd.testing.assert_frame_equal(from_fhir, plain)


def respelt_number(cell, thousands, decimal):
    comparator, whole, fraction = re.fullmatch(r"([<>]?)(\d+)(\.\d+)?", cell).groups("")
    return comparator + f"{int(whole):,}".replace(",", thousands) + fraction.replace(".", decimal)


MARKS = [("", "."), (",", "."), ("", ","), (".", ","), (" ", ","), ("\u202f", ","), ("'", ".")]
IDENTIFIERS = ["{}", "{}", "{}.0", "{:,}", " {} ", "{:.2E}", "{:06}"]
DATES = [
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%S+01:00",
    "%d.%m.%Y %H:%M",
    "%m/%d/%Y %I:%M %p",
    "%d/%m/%y %H:%M",
]
CAUSES = {"{:.2E}": "rounded", "{:06}": "may or may not", "%d/%m/%y %H:%M": "cannot be read"}


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(s, marks=pytest.mark.slow) for s in range(12, 100))]
)
def test_respelt_records_give_the_same_cohort_or_a_refusal_with_its_cause(tmp_path, seed):
    frames, draw = population(seed, 40), random.Random(seed)
    expected, excluded, _ = admissions(write(tmp_path / "clean", frames))
    marks, chosen = draw.choice(MARKS), []
    frames["labs"]["value"] = [respelt_number(cell, *marks) for cell in frames["labs"].value]
    for name, frame in frames.items():
        identifier = draw.choice(IDENTIFIERS[: 5 + 2 * (name == "labs")])
        spelling = draw.choice(DATES[: 4 + (name == "diagnoses")])
        frame["patient_id"] = [identifier.format(int(cell)) for cell in frame.patient_id]
        for column in frame.columns.intersection(["date", "start", "end", "death_date"]):
            frame[column] = pd.to_datetime(frame[column]).dt.strftime(spelling)
        text = frame.to_csv(
            sep=draw.choice(",;\t"), index=False, na_rep=draw.choice(["", "NULL", "NA"])
        )
        (tmp_path / f"{name}.csv").write_text(draw.choice(["", f"Export of {name}\n\n"]) + text)
        chosen += [identifier, spelling]
    if causes := [CAUSES[notation] for notation in chosen if notation in CAUSES]:
        with pytest.raises(InputError, match="|".join(causes)):
            admissions(tmp_path)
    else:
        respelt_cohort, respelt_excluded, _ = admissions(tmp_path)
        pd.testing.assert_frame_equal(respelt_cohort, expected)
        assert respelt_excluded == excluded


def with_resources(folder, *resources, patients="a"):
    about_a = [{"subject": {"reference": "Patient/a"}} | resource for resource in resources]
    return admissions(write_fhir(folder, as_fhir(admitted(*patients).frames()) + about_a))


def creatinine(value, when="2005-03-01T15:00:00-05:00", **fields):
    return {
        "resourceType": "Observation",
        "code": coded("http://loinc.org", "2160-0"),
        "effectiveDateTime": when,
        "valueQuantity": {"value": value, "unit": "mg/dL"},
    } | fields


def diabetes(**fields):
    code = coded("http://hl7.org/fhir/sid/icd-10", "E11.9")
    return {"resourceType": "Condition", "code": code, "onsetDateTime": "2001-01-01"} | fields


def test_fhir_skips_and_counts_what_is_in_error_refuted_or_replaced(tmp_path):
    cohort, _, counts = with_resources(
        tmp_path,
        creatinine(9, status="entered-in-error"),
        creatinine(1, id="x", meta={"lastUpdated": "2020-01-02T00:00:00Z"}),
        creatinine(8, id="x", meta={"lastUpdated": "2020-01-01T00:00:00Z"}),
        diabetes(verificationStatus=coded("", "refuted")),
        diabetes(verificationStatus=coded("", "entered-in-error")),
        {
            "resourceType": "Encounter",
            "status": "cancelled",
            "class": {"code": "IMP"},
            "period": {"start": "2004-01-01"},
        },
        {"resourceType": "Coverage", "class": [{"value": "gold"}], "code": "of another shape"},
        {"exportId": "a line of the log"},
    )
    assert cohort.loc["a", ["creatinine", "high", "diabetes", "age"]].tolist() == [1, 0, 0, 55]
    assert (
        counts.items()
        >= {
            "Observation: entered in error or refuted": 1,
            "Observation: repeated or earlier versions": 1,
            "Condition: entered in error or refuted": 2,
            "Encounter: cancelled or only planned": 1,
        }.items()
    )


def test_fhir_components_units_references_and_zones(tmp_path):
    platelets = {
        "value": 150,
        "unit": "thousand",
        "system": "http://unitsofmeasure.org",
        "code": "10*9/L",
    }
    panel = creatinine(None, code=coded("http://loinc.org", "58410-2"))
    panel["component"] = [{"code": coded("http://loinc.org", "777-3"), "valueQuantity": platelets}]
    # This is an hour before the index at the hospital, though four hours after it in UTC's clock.
    late = creatinine(
        2, "2005-03-03T04:00:00Z", subject={"reference": "https://h.test/Patient/a/_history/2"}
    )
    cohort, _, _ = with_resources(
        tmp_path, panel, late, diabetes(subject={"reference": "urn:uuid:a"})
    )
    assert cohort.loc["a", ["platelets", "creatinine", "before"]].tolist() == [150_000, 2, 1]


def test_a_part_of_a_stay_is_no_discharge_and_an_undated_death_is_no_survival(tmp_path):
    resources = as_fhir(admitted("a", "b", "c").frames())
    resources[1]["deceasedBoolean"] = True
    resources[3] |= {"status": "in-progress", "period": {"start": "2005-03-01T12:00:00-05:00"}}
    intensive_care = resources[3] | {
        "id": "icu",
        "status": "finished",
        "partOf": {"reference": "Encounter/0"},
    }
    intensive_care["period"] = {"start": "2005-03-02", "end": "2005-03-03"}
    _, excluded, _ = admissions(write_fhir(tmp_path, [*resources, intensive_care]))
    assert excluded == {"a": "follow_up", "b": "contradictory_dates"}


@pytest.mark.parametrize(
    ("onset", "recorded", "before"),
    [("2001", "2006-01-01", 1), ("2004-06", None, 1), ("2005", "2005-09-01", 0)],
)
def test_an_onset_in_some_year_or_month(tmp_path, onset, recorded, before):
    cohort, _, counts = with_resources(
        tmp_path, diabetes(onsetDateTime=onset, recordedDate=recorded)
    )
    assert cohort.before.tolist() == [before]
    assert counts["Condition: onsets known only to the year or month"] == 1


def test_a_broken_fhir_export_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="Observation: none of its identifiers"):
        with_resources(tmp_path, creatinine(1, subject={"reference": "Patient/z"}))
    (tmp_path / "1.ndjson").write_text(json.dumps({"resourceType": "Patient"}, indent=2))
    with pytest.raises(InputError, match=r"cannot be read: .*1\.ndjson"):
        admissions(tmp_path)
    with pytest.raises(InputError, match="no Patient resource"):
        admissions(write_fhir(tmp_path, [{"resourceType": "Device"}] * 2))
    with pytest.raises(InputError, match="has a Bundle"):
        with_resources(tmp_path, {"resourceType": "Bundle"})


def entering(folder, event, feature=None):
    changes = {
        "events": {"event": event, "death": {"type": "death"}},
        "entry": {"any": {"first": {"events": ["event"]}}},
        "outcome": {"events": ["death"]},
        "features": {"feature": feature or {"type": "age"}},
    }
    cohort, excluded, _ = admissions(folder, **changes)
    return cohort, len(cohort) + sum(step != "entry" for step in excluded.values())


def test_the_mimic_demo_has_35_patients_with_diabetes_as_fhir_too(public_data):
    event = {
        "type": "diagnosis",
        "icd9": ["250", "357.2", "366.41", "362.01-362.07"],
        "icd10": ["E08-E13"],
    }
    assert entering(public_data / "fhir" / "mimic-iv", event)[1] == 35
    assert entering(public_data / "mimic-iv-demo", event)[1] == 35


def test_syntheas_fhir_agrees_with_a_plain_reading(public_data):
    folder = public_data / "fhir" / "synthea-labs"
    pressure = {"type": "lab", "loinc": ["8480-6"], "units": {"mmHg": 1}, "range": [0, 300]}
    cohort, entered = entering(folder, {"type": "diagnosis", "snomed": ["444814009"]}, pressure)
    conditions, observations = (
        [json.loads(line) for line in (folder / f"{kind}.ndjson").open()]
        for kind in ("Condition", "Observation")
    )
    onsets = {}
    for resource in sorted(conditions, key=lambda resource: resource["onsetDateTime"]):
        if resource["code"]["coding"][0]["code"] == "444814009":
            onsets.setdefault(
                resource["subject"]["reference"][8:], pd.Timestamp(resource["onsetDateTime"])
            )
    expected = {}
    for resource in sorted(observations, key=lambda resource: resource["effectiveDateTime"]):
        patient, when = (
            resource["subject"]["reference"][8:],
            pd.Timestamp(resource["effectiveDateTime"]),
        )
        for part in resource.get("component", []) if patient in cohort.index else ():
            if part["code"]["coding"][0]["code"] == "8480-6" and when < onsets[
                patient
            ] + pd.Timedelta(hours=36):
                expected[patient] = part["valueQuantity"]["value"]
    assert entered == len(onsets)
    assert expected
    assert cohort.feature.dropna().to_dict() == pytest.approx(expected)
