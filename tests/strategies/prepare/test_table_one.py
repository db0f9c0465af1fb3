import itertools
import tomllib

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import public
import synthetic
from bench import Bench
from fedcohort import examples
from fedcohort_core import arrays
from fedcohort_core.disclosure import rounded
from fedcohort_core.protocol import envelope
from fedcohort_core.protocol.envelope import Envelope
from fedcohort_core.results.results import Results
from fedcohort_server import page
from fedcohort_strategies.prepare import site_tests, table_results


@pytest.fixture(scope="module")
def heart():
    """The heart study's results, its rows by site, and what each site sent in the clear."""
    table = tomllib.loads(examples.HEART_STUDY.read_text())
    del table["models"]["mlp"]
    table["validation"]["compare"] = ["local"]
    frame = pd.read_csv(examples.HEART_DATA).replace({"chol": 0, "trestbps": 0}, np.nan)
    sites, clear = dict(list(frame.groupby("hospital"))), {}

    def record(site, message, reply):
        asked = Envelope.read(message)
        if asked.kind.startswith("Site"):
            clear[site, asked.stage, asked.kind] = arrays.from_bytes(envelope.body_of(reply))
        return reply

    bench = Bench(table, sites, record)
    bench.grid.roll.agree_keys()
    results = bench.conduct().results.to_json()
    for rows in sites.values():
        rows["num"] = np.where(rows.num > 0, "positive", "negative")
    return bench.study, results, sites, clear


def counts(rows, name, levels):
    return [int((rows[name].astype(str).str.lower() == level.lower()).sum()) for level in levels]


def test_counts_quartiles_and_tests_match_scipy(heart):
    _, results, sites, _ = heart
    table, everyone = results["table_one"], pd.concat(sites.values())
    for name, variable_summary in table.items():
        columns = [
            (variable_summary["all"], everyone),
            *((variable_summary["sites"][s], sites[s]) for s in sites),
        ]
        if "levels" in variable_summary["all"]:
            levels = variable_summary["all"]["levels"]
            for cell, rows in columns:
                for shown, true in zip(
                    cell["levels"].values(), counts(rows, name, levels), strict=True
                ):
                    assert shown is None or (abs(shown - true) <= 2 and shown % 5 == 0)
            expected = stats.chi2_contingency(
                [counts(r, name, levels) for r in sites.values()], False
            )
            low, high = variable_summary["test"]["p_adjusted_between"]
            assert low <= min(expected.pvalue * 14, 1) <= high
            continue
        for cell, rows in columns:
            if cell["quartiles"]:
                values = rows[name].dropna()
                ends = [np.percentile(values, [25, 50, 75], method=m) for m in ("lower", "higher")]
                assert (np.clip(cell["quartiles"], *ends) == cell["quartiles"]).all()
        samples = [rows[name].dropna() for rows in sites.values() if rows[name].notna().any()]
        if min(map(len, samples)) < 40:
            assert variable_summary["test"]["p_adjusted_between"] == [0, 1]
            continue
        expected = stats.kruskal(*samples)
        assert variable_summary["test"]["statistic"] ** 0.5 == pytest.approx(
            expected.statistic**0.5, abs=0.1, rel=0.02
        )
        assert variable_summary["test"]["p_adjusted"] == pytest.approx(
            min(variable_summary["test"]["p"] * 14, 1), rel=0.1
        )
    assert table["chol"]["all"]["absent_sites"] == 1


def test_no_small_count_can_be_read_or_pinned_by_subtraction(heart):
    study, results, sites, clear = heart
    assert (sites["Switzerland"].num == "negative").sum() == 8
    for (site, _, kind), reply in clear.items():
        if kind == "SiteResults" and site == "Switzerland":
            assert np.isnan([*reply.values()]).all()
        for cells in (reply[name] for name in ("levels", "missing", "excluded") if name in reply):
            assert (np.isnan(cells) | ((cells > 10) & (cells % 5 == 0))).all()

    def bounds(shown):
        return (0, np.inf) if shown is None else (shown - 2, shown + 2) if shown else (0, 0)

    rows = [results["sites"][site]["rows"] for site in sites]
    for name, variable_summary in results["table_one"].items():
        if "levels" not in variable_summary["all"]:
            continue
        columns = [*variable_summary["sites"].values(), variable_summary["all"]]
        cells = [[*c["levels"].values(), c.get("missing", 0)] for c in columns]
        low, high = np.moveaxis([[bounds(cell) for cell in line] for line in cells], -1, 0)
        if name != "num":
            high[np.isinf(high)] = 12
        high, totals = np.minimum(high, 920), np.array([*rows, sum(rows)])[:, None]
        for _ in range(5):
            low = np.maximum(low, totals - high.sum(1, keepdims=True) + high)
            high = np.minimum(high, totals - low.sum(1, keepdims=True) + low)
            low[:-1] = np.maximum(low[:-1], low[-1] - high[:-1].sum(0) + high[:-1])
            high[:-1] = np.minimum(high[:-1], high[-1] - low[:-1].sum(0) + low[:-1])
        assert (low <= high).all()
        assert not ((low == high) & (low >= 1) & (low <= 9)).any(), name

    published = page.render(study, Results.model_validate(results))["tables/table-1.csv"]
    shown = [
        cell for line in published.splitlines() if "median" not in line for cell in line.split(",")
    ]
    assert not [
        cell
        for cell in shown
        if cell.partition(" (")[0].isdigit() and "%" in cell and int(cell.partition(" (")[0]) < 10
    ]


def test_a_two_level_breakdown_never_pins_a_small_count():
    for total, small in itertools.product(range(10, 200), range(1, 10)):
        other = rounded(np.array(total - small), np.array(total - small), 10)
        candidates = np.arange(13)
        published = rounded(total - candidates, total - candidates, 10)
        assert np.isclose(published, other, equal_nan=True).sum() > 1


def test_table_one_can_be_switched_off():
    table = synthetic.study() | {"report": {"table_one": False}}
    results = synthetic.run(table, synthetic.hospitals()).results
    assert results["table_one"] is None
    assert "SiteTable" not in {release["kind"] for release in results["releases"]}


def test_one_patient_with_many_rows_shows_nowhere():
    sites = {
        n: f.assign(id=f.index, hiv="no", rare=np.nan) for n, f in synthetic.hospitals().items()
    }
    features = {"hiv": {"type": "category", "levels": ["no", "yes"]}}
    table = synthetic.study(features=features | {"rare": synthetic.number(0, 99, bins=4)}, id="id")
    table["preprocessing"] = {"outliers": [0.01, 99.99]}
    sites["A"].loc[0, ["hiv", "rare", "age"]] = ["yes", 73.21, 117.5]
    once = synthetic.run(table, sites).results
    sites["A"] = pd.concat([sites["A"], *[sites["A"][:1]] * 24])
    often = synthetic.run(table, sites).results
    assert often["table_one"] == once["table_one"]
    assert often["table_one"]["hiv"]["all"]["levels"]["yes"] is None
    assert often["quantiles"]["age"]["99.99"] < 90
    assert set(often["quantiles"]["rare"].values()) == {0, 99}


def test_one_test_set_gives_no_small_count_of_errors(public_data):
    table, sites = public.flamby(public_data, {"m": synthetic.LOGISTIC})
    finished, errors = synthetic.run(table, sites), {}
    metrics_by_site = finished.results["models"]["m"]["metrics"]["federated"]["sites"]
    for name, rows in sites.items():
        test = rows[rows.split == "test"]
        if metrics_by_site[name]["auroc"]:
            errors[name] = ((finished.models["m"].risk(test) > 0.5) != (test.num > 0)).sum()
    assert min(errors.values()) == 8
    assert not any(site["accuracy"] for site in metrics_by_site.values())


def with_flag(counts):
    sites = synthetic.hospitals((115, 479, 350))
    for rows, count in zip(sites.values(), counts, strict=True):
        rows["flag"] = np.where(rows.index < count, "yes", "no")
    return synthetic.study(features={"flag": {"type": "category", "levels": ["no", "yes"]}}), sites


def test_with_no_count_withheld_the_chi_square_is_scipys():
    table, sites = with_flag((20, 50, 60))
    test = synthetic.run(table, sites).results["table_one"]["flag"]["test"]
    expected = stats.chi2_contingency([[20, 95], [50, 429], [60, 290]], correction=False)
    assert test["statistic"] == pytest.approx(expected.statistic, rel=5e-3)
    assert test["df"] == expected.dof
    assert test["p_adjusted"] == pytest.approx(expected.pvalue * 5, rel=0.05)


@pytest.mark.parametrize("is_guarded", [True, False])
def test_no_statistic_tells_apart_tables_that_show_the_same_counts(monkeypatch, is_guarded):
    if not is_guarded:
        monkeypatch.setattr(site_tests, "may_be_exact", lambda *_: True)
    seen = []
    for flagged in ((1, 5, 6), (2, 6, 4)):
        bench = Bench(*with_flag(flagged))
        history = bench.driver.new_history()
        for method in bench.study.methods():
            state = bench.driver.run(method, history)
            if method.kind == "table":
                break
        flag = table_results.table(bench.study, history.sites, state)["flag"]
        seen.append((flag, state.statistic[3]))
    (first, first_total), (second, second_total) = seen
    assert (first.sites, first.all) == (second.sites, second.all)
    assert (first.test == second.test) is is_guarded
    assert (first_total == second_total) == is_guarded


def test_the_bounds_hold_the_exact_p_value():
    rng = np.random.default_rng(0)
    informative = 0
    for _ in range(2000):
        sites, levels = rng.integers(2, 6, 2)
        shares = rng.dirichlet(np.full(levels, rng.choice([1, 30, 1000])), sites)
        table = rng.multinomial(rng.choice([0, 8, 60, 400, 5000], sites), shares)
        tested = table[table.any(axis=1)]
        if len(tested) < 2 or table.sum(axis=0).min() < 10:
            continue
        shown = rounded(table, table, 10)
        least, most = np.nan_to_num(shown - 2), np.nan_to_num(shown + 2, nan=12)
        low, high = site_tests.p_value_bounds(least, most)
        assert low <= stats.chi2_contingency(tested, correction=False).pvalue <= high
        informative += high < 0.05 or low > 0.05
    assert informative > 500


def test_the_report_says_when_no_split_tests_a_term_of_the_saved_model():
    table, sites = with_flag((2, 6, 6))
    results = synthetic.run(table, sites).results
    assert results["omitted_terms"]["flag=yes"].startswith("in every split")
    report = page.render(synthetic.parse(table), Results.model_validate(results))["report.html"]
    assert "no result tests it" in report
    assert "the models that were tested did not" in report


@pytest.mark.parametrize(("flagged", "shown"), [(0, [945, 0]), (1, [None, None]), (13, [930, 15])])
def test_the_patients_less_a_common_level_do_not_count_a_rare_one(flagged, shown):
    """Of 944 patients, "945" without the flag would leave exactly one with it."""
    column = synthetic.run(*with_flag((0, flagged, 0))).results["table_one"]["flag"]["all"]
    assert list(column["levels"].values()) == shown
