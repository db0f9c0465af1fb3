import json

import numpy as np
import pytest

import public
import synthetic
from processes import cli, write_study
from synthetic import hospitals, number, run, study

WIDE = study(features={"lab": number(-1000, 1000)}, repeats=1)


@pytest.mark.parametrize(
    ("sizes", "told"), [((300, 200), "AB"), ((3000, 50, 60), "A"), ((90,) * 8, "A")]
)
@pytest.mark.parametrize(("factor", "side"), [(18, "larger"), (1 / 18, "smaller"), (88, "larger")])
def test_the_site_in_another_unit_is_told_and_no_other(sizes, told, factor, side, caplog):
    sites = hospitals(sizes)
    sites["A"]["lab"] *= factor
    assert run(WIDE, sites).results["odd_features"] == {"spread": ["lab"], "missing share": []}
    assert "".join(message[0] for message in caplog.messages) == told
    assert f'A: The spread of "lab" is far {side}' in caplog.messages[0]


def test_like_sites_raise_no_alarm(public_data, caplog):
    table, sites = public.mexico(public_data, {"m": synthetic.LOGISTIC})
    for results in (run(table, sites).results, run(WIDE, hospitals((25,) * 20)).results):
        assert not any(results["odd_features"].values())
    assert not caplog.messages


def test_the_steward_hears_before_training_and_the_report_names_no_site(deploy, tmp_path):
    sites = hospitals()
    sites["B"].loc[::2, "ward"] = np.nan
    deployment = deploy(study(), sites)
    deployment.run()
    _, a, b, _ = (party.text for party in deployment.started)
    warning = 'The missing share of "ward" is far larger'
    assert b.index(warning) < b.index("Training m")
    assert "far" not in a
    site_results = json.loads(next(deployment.kit("B").glob("results/*/results.json")).read_text())
    assert site_results["oddities"][0].startswith(warning)
    assert "is odd at some site" in (tmp_path / "run" / "report.html").read_text()
    simulated = cli("simulate", *write_study(tmp_path, study(), sites), "--out", tmp_path / "again")
    assert f"B: {warning}" in simulated.stderr
