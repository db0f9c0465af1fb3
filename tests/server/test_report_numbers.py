"""Every number on the page and in the CSV tables is in results.json, or derived as stated here."""

import csv
import html
import json
import math
import re
import tomllib

import numpy as np
import pandas as pd
import pytest

import synthetic
from fedcohort import examples, terminal
from fedcohort.examples import synthetic_records
from fedcohort_core.results.results import Results
from fedcohort_server import external, page
from fedcohort_strategies.studies import read_study
from private_studies import secret
from synthetic import FIXED, LOGISTIC, hospitals, study, with_split

NUMBER = re.compile(r"(?<![\w.\]-])[-+]?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?%?(?![\w\]])")
# The report's own words that have a digit in them and say nothing about a run.
FIXED_WORDS = re.compile(
    r"95%|Table 1|nearest 5|<0\.001|to 0\.01 unless|up to 40 terms|under 100 events|under 10 a term"
    r"|BMJ 2024, doi:\S+|Apache-2\.0|last 20 rounds|nearer to 0\.5|ResNet-18"
)
AGES = {"feature": "age", "cuts": [65]}


def plain(out):
    models = {"m": LOGISTIC, "net": {"type": "mlp", "hidden": [4]}}
    labelled = {"age": synthetic.number(0, 120, label="Age", unit="years", spline=4)}
    table = study(models, labelled, split=FIXED, compare=["local"], subgroups=["ward", AGES])
    table["outcome"]["label"] = "Death in hospital"
    sites = with_split(hospitals((400, 300, 250, 200, 8)))
    names = [
        f"University Hospital of Greater {part} Manchester NHS Foundation Trust" for part in "NS"
    ]
    sites |= {names[0]: sites.pop("A"), names[1]: sites.pop("B")}
    synthetic.run(table, sites, out=out)


def five_classes(out):
    sites = hospitals((500, 400, 300))
    for frame in sites.values():
        noise = np.random.default_rng(0).normal(size=len(frame))
        frame["grade"] = pd.qcut(frame.lab + noise, 5, labels=list("vwxyz")).astype(str)
    outcome = {"column": "grade", "classes": list("vwxyz")}
    synthetic.run(study() | {"outcome": outcome}, sites, out=out)


def private(out):
    table = secret({"m": {"type": "logistic", "rounds": 10}}, epsilon=4.0)
    synthetic.run(table, hospitals((1500, 900, 60)), out=out)


def validation(out):
    synthetic.run(study(), hospitals(), out=out.parent / "first")
    path = out.parent / "study.toml"
    path.write_text(external.study_text(out.parent / "first" / "models" / "m", out.parent))
    synthetic.run(path, hospitals((260, 180, 7), seed=7), out=out)


def joint(out):
    table, data = pytest.importorskip("vertical").two_tables(rows=300, repeats=1, epochs=2)
    synthetic.run(table | {"privacy": {"epsilon": 3.0, "delta": 1e-5}}, data, out=out)


def cohort(out):
    synthetic_records.write(out.parent / "records", 5_000, sites=2)
    table = tomllib.loads(examples.HEART_STUDY.with_name("diabetes-synthetic.toml").read_text())
    features = {"ccs": False, "age": {"type": "age"}, "sex": {"type": "sex"}}
    table["cohort"] |= {"min_cases": 20, "features": features}
    table |= {"models": {"m": LOGISTIC}, "validation": {"repeats": 2, "compare": []}}
    synthetic.run(table, out.parent / "records", site_column="hospital", out=out)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    made = {}

    def folder(kind):
        if kind not in made:
            kind(out := tmp_path_factory.mktemp(kind.__name__) / "run")
            made[kind] = out
        return made[kind]

    return folder


def read(folder):
    return read_study(folder / "study.toml"), json.loads((folder / "results.json").read_text())


def words(markup):
    """The page's text, without figures, whose axes have ticks, and the checklist's item numbers."""
    markup = re.sub(r"(?s)<(style|svg)\b.*?</\1>", " ", markup).replace("<wbr>", "")
    body, checklist = markup.split('<h2 id="checklist">')
    checklist = re.sub(r"<tr><td.*?</td>", "", checklist)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body + checklist)).split())


def numbers_in(value):
    """Curves are only drawn, and their many points would match almost any number."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from numbers_in(key)
            if key == "curves":
                curves = (curve for arm in item.values() for curve in arm.values())
                yield from numbers_in([curve["auprc_between"] for curve in curves])
            else:
                yield from numbers_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from numbers_in(item)
    elif isinstance(value, str):
        yield from (float(text.replace(",", "").rstrip("%")) for text in NUMBER.findall(value))
    elif value is not None:
        yield float(value)


def derived(parsed, results):
    """Counts of things, Table 1's percentages, and the accuracy that rounds are counted to."""
    sites, table = results["sites"], results.get("table_one") or {}
    yield from range(len(sites) + 1)
    yield from (len(parsed.features), len(parsed.encoding.terms))
    for row in table.values():
        sizes = [results["totals"]["patients"], *(site["patients"] for site in sites.values())]
        for column, size in zip([row["all"], *row["sites"].values()], sizes, strict=True):
            counts = [n for n in (*column.get("levels", {}).values(), column.get("missing")) if n]
            yield from (n / max(size, sum(counts)) for n in counts if size)
    for model in results["models"].values():
        if curve := model.get("learning"):
            yield curve["accuracy"][-1] - 0.01
    if "holder" in results:
        trained = results["training_patients"]["saved"].values()
        yield from (patients / sum(trained) for patients in trained)


def unexplained(text, known):
    """The printed numbers that are not a known one, rounded to the digits printed."""
    for printed in NUMBER.findall(FIXED_WORDS.sub(" ", text)):
        digits, _, power = printed.replace(",", "").rstrip("%").partition("e")
        scale = 10.0 ** (int(power or 0) - 2 * printed.endswith("%"))
        step = scale * 10.0 ** -len(digits.partition(".")[2])
        if np.abs(known - float(digits) * scale).min() > step * 0.500001:
            yield printed


@pytest.mark.parametrize("kind", [plain, five_classes, private, validation, joint, cohort])
def test_each_printed_number_is_in_the_results(folder_of, kind):
    parsed, results = read(folder := folder_of(kind))
    settings = parsed.model_dump(mode="json")
    known = np.array([*numbers_in([results, settings]), *derived(parsed, results)])
    text = words((folder / "report.html").read_text())
    assert results["run"]["date"] in text
    assert 'Run "run"' in text
    assert len(NUMBER.findall(text)) > 80
    assert not list(unexplained(text, known))
    for path in folder.glob("tables/*.csv"):
        rows = csv.reader(path.read_text("utf-8-sig").splitlines())
        cells = " ; ".join(cell for row in rows for cell in row[path.stem == "tripod-ai" :])
        assert not list(unexplained(cells, known)), path.name
    assert list(unexplained("It had 4,321 records and 7.654.", known)) == ["4,321", "7.654"]


@pytest.mark.parametrize("kind", [plain, private, joint, cohort])
def test_each_link_has_its_heading(folder_of, kind):
    markup = (folder_of(kind) / "report.html").read_text()
    headings = set(re.findall('<h[23] id="(.*?)"', markup))
    assert set(re.findall('<a href="#(.*?)"', markup)) <= headings


def test_a_fixed_split_is_told_as_it_was(folder_of):
    text = words((folder_of(plain) / "report.html").read_text())
    trained = sum(size * 2 // 3 for size in (400, 300, 250, 200, 8))
    assert f"Trained on about {5 * round(trained / 5)} records at 5 sites" in text
    for phrase in (
        'predicts "Death in hospital"',
        "rests on 4 of the 5 sites",
        'by "test" in the column "split"',
        "Performance leaves out E",
        "ward: icu vs medical",
        "Age (years): <65",
        'for the class "positive"',
    ):
        assert phrase in text


def test_table_one_counts_a_withheld_site_without_telling_its_size(folder_of):
    _, results = read(folder_of(plain))
    by_class = results["table_one"]["died"]["all"]["levels"].values()
    assert results["sites"]["E"]["rows"] is results["totals"]["rows"] is None
    assert results["totals"]["patients"] == sum(by_class) == pytest.approx(1158, abs=4)
    with (folder_of(plain) / "tables" / "table-1.csv").open(encoding="utf-8-sig") as file:
        wards = [row[1:-1] for row in csv.reader(file) if row[0].startswith("ward")]
    for column in zip(*wards, strict=True):
        assert sum(map(int, re.findall(r"(\d+)%", "".join(column)))) <= 101


def test_a_private_run_leads_with_all_rows(folder_of, capsys):
    parsed, results = read(folder_of(private))
    federated = results["models"]["m"]["metrics"]["federated"]
    federated["within"]["auroc"] = {"mean": 1.0, "low": 0.5, "high": 1.0}
    text, area = (
        words(page.render(parsed, Results.model_validate(results))["report.html"]),
        federated["all"]["auroc"],
    )
    assert f'{results["thresholds"]["positive"]} for the class "positive"' in text
    assert f"AUROC over all sites of {area['mean']:.2f}" in text
    assert f"Trained on about {results['totals']['training_patients']:,} patients" in text
    assert results["totals"]["training_patients"] == pytest.approx(0.7 * 2460, rel=0.06)
    terminal.show_results(folder_of(private))
    assert f"{area['mean']:.3f} ({area['low']:.3f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kind", "said", "unsaid"),
    [
        (validation, "logistic regression on 3 predictors, trained beforehand", "meta-analysis"),
        (joint, "randomised response at epsilon 3", "meta-analysis"),
        (cohort, "an age of at least 18 at the first encounter", "meta-analysis"),
        (five_classes, "meta-analysis", "DeLong"),
    ],
)
def test_methods_say_what_was_done(folder_of, kind, said, unsaid):
    methods = words((folder_of(kind) / "report.html").read_text()).split("ready to paste")[1]
    assert said in methods.split("TRIPOD+AI checklist")[0]
    assert unsaid not in methods


def test_the_flow_has_every_class(folder_of):
    assert (folder_of(five_classes) / "figures" / "flow.svg").read_text().count(">z: ") == 2


def test_a_model_is_printed_in_full(folder_of):
    parsed, results = read(folder_of(plain))
    results["subgroups_with_remainder"] = ["ward=icu"]
    model = results["models"]["m"]
    model["metrics"]["federated"]["within"]["auroc"] = {"mean": 0.99, "low": 0.98, "high": 1.0}
    model["coefficients"]["lab"]["estimate"] = math.pi
    model |= {
        "knots": {"age": [43.5, 56.0, 63.8125, 76.5]},
        "odds_ratios": {
            "lab": {"mean": 2.0, "low": 1.5, "high": 2.5},
            "ward=icu": {"mean": 3.0, "low": None, "high": None},
        },
        "without_odds_ratio": dict.fromkeys(("age", "age'"), "it is a term of a spline"),
        "standard_errors": "clustered",
        "imputed": {"age": 60.25, "lab": 0.125},
    }
    files = page.render(parsed, Results.model_validate(results))
    rows = {row[0]: row for row in csv.reader(files["tables/m-odds-ratios.csv"].splitlines())}
    assert [rows["lab"][at] for at in (2, 4, 5)] == ["3.14159", "2.000 (1.500 to 2.500)", "0.125"]
    assert [rows[term][4] for term in ("ward=icu", "ward=surgical", "age")] == ["3.000", "", ""]
    assert "Age" not in files["figures/m-odds-ratios.svg"]
    for phrase in (
        "43.5, 56, 63.8125, 76.5",
        "Harrell's basis as in R's rms",
        '"Age (years)" and "Age\'", as it is a term of a spline',
        "clustered by patient",
        "ward: icu, with a few others",
        "0.990 suggests leakage",
    ):
        assert phrase in words(files["report.html"])


def test_a_deployment_names_its_run_as_the_audit_log_does(deploy, tmp_path):
    deployment = deploy(study(repeats=1), hospitals())
    run = deployment.run()["run"]["id"]
    assert run in {entry.run for entry in deployment.audit("A")}
    assert f"run {run} in the sites" in (tmp_path / "run" / "report.html").read_text()


def test_labels_do_not_decide_whether_a_saved_model_fits(folder_of, tmp_path):
    table = tomllib.loads(external.study_text(folder_of(plain) / "models" / "m", tmp_path))
    table["features"]["age"] |= {"label": "Alter", "unit": "Jahre"}
    del table["outcome"]["label"]
    assert external.saved_model(synthetic.parse(table), tmp_path)
