"""Each rule of the presets at its edge, and against a slow, plain reference."""

import itertools

import pandas as pd
import pytest

from fedcohort_client.cohort.codes import ccs_category
from histories import FASTING, RANDOM, random_histories
from records import START, Records, built, write

# What a patient has, and the day of entry.
ENTRIES = {
    "one lab": (lambda r: r.lab(5), None),
    "730 days": (lambda r: r.lab(5).lab(735), 735),
    "731 days": (lambda r: r.lab(5).lab(736), None),
    "a later pair": (lambda r: r.lab(5).lab(900).lab(950), 950),
    "just under": (lambda r: r.lab(5, value=6.49).lab(6), None),
    "at the threshold": (lambda r: r.lab(5, value=6.5).lab(6, FASTING, 126, "mg/dL"), 6),
    "two HbA1c on a day": (lambda r: r.lab(5).lab(5.5, value=8), None),
    "two glucoses on a day": (
        lambda r: r.lab(5, FASTING, 130, "mg/dL").lab(5, RANDOM, 250, "mg/dL"),
        None,
    ),
    "HbA1c and glucose on a day": (lambda r: r.lab(5).lab(5, RANDOM, 200, "MG/DL"), 5),
    "SI units": (
        lambda r: r.lab(5, "59261-8", 48, "mmol/mol").lab(9, "14749-6", 11.1, "mmol/L"),
        9,
    ),
    "SI units under": (lambda r: r.lab(5, "59261-8", 47, "mmol/mol").lab(9), None),
    "a decimal comma": (lambda r: r.lab(5, value="7,1").lab(9), 9),
    "a result in words": (lambda r: r.lab(5, value="___").lab(9), None),
    "inpatient": (lambda r: r.code(7, "250.00", "inpatient"), 7),
    "undotted": (lambda r: r.code(7, "e119", "inpatient"), 7),
    "secondary": (lambda r: r.code(7, "E11.9", "inpatient", primary=0), None),
    "outside a range": (lambda r: r.code(7, "362.10", "inpatient"), None),
    "inside a range": (lambda r: r.code(7, "36207", "inpatient"), 7),
    "an ICD-9 E code": (lambda r: r.code(7, "E112", "inpatient", system="icd9"), None),
    "two visits": (lambda r: r.code(7, "250", "outpatient").code(8, "E10.9", "outpatient"), 8),
    "two visits on a day": (
        lambda r: r.code(7, "250", "outpatient").code(7, "250", "outpatient"),
        None,
    ),
    "emergency visits": (lambda r: r.code(7, "250", "emergency").code(8, "250", "emergency"), None),
    "gestational": (
        lambda r: r.code(7, "648.83", "inpatient").code(8, "O24.41", "inpatient"),
        None,
    ),
    "280 days before a birth": (lambda r: r.lab(5).lab(20).code(300, "650"), None),
    "281 days before a birth": (lambda r: r.lab(5).lab(19).code(300, "O80"), 19),
    "84 days after a birth": (lambda r: r.lab(384).lab(400).code(300, "O80"), None),
    "85 days after a birth": (lambda r: r.lab(385).lab(400).code(300, "O80"), 400),
}
# What a patient has, and their outcome or the rule that removes them.
FATES = {
    "no complication": (lambda r, n: r.diabetic(n), 0),
    "18 at the first visit": (lambda r, n: r.diabetic(n, born="1987-03-01"), 0),
    "a day short of 18": (lambda r, n: r.diabetic(n, born="1987-03-02"), "adult"),
    "no date of birth": (lambda r, n: r.diabetic(n, born=None), "adult"),
    "24 encounters": (lambda r, n: r.diabetic(n, visits=24), "encounters"),
    "500 encounters": (lambda r, n: r.diabetic(n, visits=500), 0),
    "501 encounters": (lambda r, n: r.diabetic(n, visits=501), "encounters"),
    "a case on the index day": (lambda r, n: r.diabetic(n, last=30).code(1836, "E11.21"), 1),
    "a case the day before": (lambda r, n: r.diabetic(n).code(1835, "250.40"), "earlier_outcome"),
    "another one before": (
        lambda r, n: r.diabetic(n).code(900, "357.2").code(2000, "250.4"),
        "earlier_outcome",
    ),
    "another one after": (lambda r, n: r.diabetic(n).code(2000, "E11.319"), "competing"),
    "both after": (lambda r, n: r.diabetic(n).code(2000, "E11.319").code(2900, "25041"), 1),
    "seven years": (lambda r, n: r.diabetic(n, last=2566), 0),
    "a day short of seven": (lambda r, n: r.diabetic(n, last=2565), "follow_up"),
}


@pytest.fixture(scope="module", params=["in order", "shuffled and repeated"])
def cases(request, tmp_path_factory):
    records = Records()
    for name, (add, _) in ENTRIES.items():
        add(records.patient(name))
    for name, (add, _) in FATES.items():
        add(records, name)
    frames = records.frames()
    if request.param != "in order":
        frames = {
            name: pd.concat([f, f]).sample(frac=1, random_state=0) for name, f in frames.items()
        }
    return built(write(tmp_path_factory.mktemp("cases"), frames))


def entry_day(trace, name):
    date = trace.entry_date[name]
    return None if pd.isna(date) else (date - START.date()).days


@pytest.mark.parametrize("name", ENTRIES)
def test_entry(cases, name):
    assert entry_day(cases[1], name) == ENTRIES[name][1]
    assert (cases[1].excluded_by[name] == "entry") == (ENTRIES[name][1] is None)


@pytest.mark.parametrize("name", FATES)
def test_fate(cases, name):
    cohort, trace = cases
    assert cohort.outcome.get(name, trace.excluded_by[name]) == FATES[name][1]


def test_ccs_tells_the_two_systems_apart_and_falls_back_to_a_parent():
    codes = [("icd9", "E8859"), ("icd10", "E8859"), ("icd9", "V700"), ("icd10", "V700XXA")]
    assert [ccs_category(*code) for code in codes] == [2603, None, 256, 2610]
    assert [ccs_category("icd10", code) for code in ("N183", "N1830", "ZZZ")] == [158, 158, None]


def reference(records, name, born):
    def days(text):
        return (pd.Timestamp(text) - START).days

    visits = {
        row[0]: (days(row[2]), row[4]) for row in records.rows["encounters"] if row[1] == name
    }
    coded = [
        (days(r[2]), r[4], visits[r[1]][1], r[5]) for r in records.rows["diagnoses"] if r[0] == name
    ]
    labs = [(days(r[1]), r[2], r[3]) for r in records.rows["labs"] if r[0] == name]
    episodes = []
    for when in sorted(when for when, code, *_ in coded if code == "O80"):
        if not episodes or when - episodes[-1][-1] > 365:
            episodes.append([])
        episodes[-1].append(when)

    def counts(when):
        return not any(
            min(episode[0], episode[-1] - 280) <= when <= episode[-1] + 84 for episode in episodes
        )

    high = [(when, test) for when, test, value in labs if value in (6.5, 200) and counts(when)]
    diabetes = [row for row in coded if row[1][:3] in ("250", "E11") and counts(row[0])]
    met = [when for when, _, kind, primary in diabetes if kind == "inpatient" and primary]
    for (first, a), (second, b) in itertools.product(high, repeat=2):
        met += [second] * (0 < second - first <= 730 or (first == second and a != b))
    seen = [when for when, _, kind, _ in diabetes if kind == "outpatient"]
    met += [second for first in seen for second in seen if 0 < second - first <= 730]
    if not met:
        return None, "entry", None
    entry, first = min(met), START + pd.Timedelta(days=min(when for when, _ in visits.values()))
    kidney, nerve = (
        [when for when, code, *_ in coded if code == complication_code]
        for complication_code in ("250.40", "E11.40")
    )
    last = max(when for when, *_ in [*visits.values(), *labs])
    failures = {
        "adult": first.year - int(born[:4]) < 18,
        "encounters": len(visits) < 25,
        "earlier_outcome": any(when < entry + 1826 for when in kidney + nerve),
        "competing": not kidney and nerve,
        "follow_up": not kidney and last < entry + 2556,
    }
    held = {code for when, code, *_ in coded if when < entry + 1826}
    features = [
        int(bool(held & feature_codes))
        for feature_codes in ({"250.00", "E11.9"}, {"I10"}, {"428.0"}, {"493.90"})
    ]
    return (
        entry,
        next((rule for rule, fails in failures.items() if fails), int(bool(kidney))),
        features,
    )


def test_a_plain_reference_agrees_on_random_histories(tmp_path):
    records, fates = random_histories(400, seed=0), set()
    cohort, trace = built(write(tmp_path, records.frames()))
    for name, born, *_ in records.rows["patients"]:
        entry, fate, features = reference(records, name, born)
        assert (entry_day(trace, name), cohort.outcome.get(name, trace.excluded_by[name])) == (
            entry,
            fate,
        )
        if fate in (0, 1):
            assert cohort.loc[name, ["ccs_49", "ccs_98", "ccs_108", "ccs_128"]].tolist() == features
        fates.add(fate)
    assert len(fates) == 8


def test_no_event_after_the_index_changes_a_feature(tmp_path):
    records = random_histories(300, seed=1)
    features = {"age": {"type": "age"}, "visits": {"type": "count", "events": ["encounter"]}}
    features["hba1c"] = {"type": "lab", "loinc": ["4548-4"], "units": {"%": 1}, "range": [3, 20]}
    before, _ = built(write(tmp_path, records.frames()), features=features)
    for name, index in before.index_date.items():
        records.name, later = name, (index - START.date()).days
        records.code(later, "J45.909", "inpatient").code(later, "O80").lab(later, value=15)
        records.code(later + 1, "250.40").code(later + 400, "I50.9", "outpatient")
    after, _ = built(write(tmp_path, records.frames()), features=features)
    assert (len(before) > 20, before.hba1c.notna().any()) == (True, True)
    pd.testing.assert_frame_equal(
        after.loc[before.index].drop(columns="outcome"), before.drop(columns="outcome")
    )


def test_the_covid_admission_preset(tmp_path):
    records = Records()

    def admitted(name, tested=0.5, stay=3, result="Detected", **options):
        return (
            records.patient(name, visits=0, **options)
            .visit(0.5, "inpatient", stay)
            .lab(tested, "94500-6", result, None)
        )

    admitted("home").code(-30, "I10").code(1, "N18.3").lab(0.6, "2160-0", 88.4, "µmol/L").lab(
        1, "2160-0", 3, "mg/dL"
    )
    records.lab(2.01, "2951-2", 150, "mmol/L").lab(0.4, "2823-3", 4, "mmol/L").lab(
        1.99, "8867-4", 90, "/min"
    )
    admitted("tested after 48 hours", tested=2.5)
    admitted("tested too late", tested=2.51)
    admitted("negative", result="not detected")
    admitted("a child", born="1990-01-01")
    admitted("died on day 7", died=7)
    admitted("died on day 8", died=8, stay=None)
    admitted("died in the first hours", died=0)
    admitted("still in", stay=None)
    admitted("still in after a week", stay=None).lab(7, "2951-2", 140, "mmol/L")
    cohort, trace = built(write(tmp_path, records.frames()), "covid-admission")
    assert trace.excluded_by.dropna().to_dict() == {
        "tested too late": "entry",
        "negative": "entry",
        "a child": "adult",
        "died in the first hours": "earlier_outcome",
        "still in": "follow_up",
    }
    assert cohort.index[cohort.outcome == 1].tolist() == ["died on day 7"]
    home = cohort.loc["home"]
    assert home[["age", "hypertension", "kidney_disease", "heart_rate"]].tolist() == [55, 1, 0, 90]
    assert home.creatinine == pytest.approx(1, abs=0.001)
    assert home[["sodium", "potassium"]].isna().all()
