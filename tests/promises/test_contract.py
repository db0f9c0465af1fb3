"""What every registered model family must do with every registered kind of outcome."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import fedcohort
import synthetic
from fedcohort_client.app import Responder
from fedcohort_client.hospital import Hospital
from fedcohort_core.arrays import shapes_of
from fedcohort_core.protocol.envelope import Envelope
from fedcohort_server.deployment import deployed
from fedcohort_server.external import study_text
from fedcohort_server.queue_grid import InProcessGrid
from fedcohort_strategies.registry import MODELS, OUTCOMES
from recording import Recording


class Example(NamedTuple):
    """An outcome to test with. recomputed: its headline metric, from rows and their predictions."""

    outcome: dict
    headline: str
    least_useful: float
    recomputed: object


EXAMPLES = {
    "classes": [
        Example(
            {"column": "died", "positive": [1], "negative": [0]},
            "auroc",
            0.75,
            lambda rows, risks: roc_auc_score(rows.died, risks),
        ),
        Example(
            {"column": "grade", "classes": [0, 1, 2]},
            "auroc",
            0.65,
            lambda rows, risks: roc_auc_score(rows.grade, risks, multi_class="ovr"),
        ),
    ],
}
# A family that is not listed runs on its defaults, and must equal its pooled arm.
QUICK_SETTINGS = {"mlp": {"hidden": [8], "rounds": 12}}
GAP_TO_POOLED = {"mlp": 0.02}

CASES = [
    pytest.param((family, example), id=f"{family}-{kind}-{example.outcome['column']}")
    for family in MODELS
    for kind in OUTCOMES
    for example in EXAMPLES[kind]
]


def hospitals():
    sites = synthetic.with_split(synthetic.hospitals((450, 360, 300)))
    for seed, frame in enumerate(sites.values()):
        noise = np.random.default_rng(seed).logistic(size=len(frame))
        frame["grade"] = np.digitize((frame.age - 60) / 8 + frame.lab + noise, [-1, 1])
        frame.loc[::11, "lab"] = np.nan
    return sites


def study_of(case, **validation):
    family, example = case
    model = {"type": family, **QUICK_SETTINGS.get(family, {})}
    return synthetic.study({"m": model}, **validation) | {"outcome": example.outcome}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def finished(case, tmp_path_factory):
    table = study_of(case, split=synthetic.FIXED, compare=["local", "pooled"])
    return synthetic.run(table, hospitals(), out=tmp_path_factory.mktemp("contract") / "run")


def test_it_learns_and_equals_its_pooled_arm(case):
    family, example = case
    results = synthetic.run(study_of(case, compare=["pooled"]), hospitals()).results
    federated, pooled = (
        synthetic.metric(results, example.headline, arm=arm) for arm in ("federated", "pooled")
    )
    assert federated > example.least_useful
    assert federated == pytest.approx(pooled, abs=GAP_TO_POOLED.get(family, 1e-4))


def test_it_stays_within_its_plan(case):
    recording = Recording(study_of(case), hospitals()).run()
    plan = recording.grid.plan
    fitting_bytes = 0
    for request, total in recording.exchanges:
        release = plan[request.stage, request.wire_name]
        assert request.round < release.times
        if request.release == "sum":
            assert shapes_of(total) == release.shapes
        if release.stage.fits_model:
            fitting_bytes += release.bytes
    asked = [request.exchange for request, _ in recording.exchanges]
    assert len(set(asked)) == len(asked)
    assert recording.results["models"]["m"]["bytes_sent"] == fitting_bytes > 0


class Killed(BaseException):
    """Nothing catches it, and nothing that was in memory outlives it."""


def run_from_disk(deployment, out, kills=lambda asked: False):
    """Start every end afresh from its folder. kills: whether all die once a site has answered."""
    folder = deployment.folder
    responders = {
        site: Responder(
            Hospital.open(
                deployment.kit(site), folder / "study.toml", folder / f"{site}.csv", None, False
            )
        )
        for site in deployment.sites
    }

    def second_site(message):
        reply = responders["B"](message)
        if kills(Envelope.read(message)):
            raise Killed
        return reply

    try:
        with deployed(folder / "study.toml", deployment.kit("coordinator"), folder / out) as server:
            server.run_on(InProcessGrid(responders | {"B": second_site}))
    finally:
        for responder in responders.values():
            responder.hospital.store.close()


def test_it_is_the_same_after_kills(case, deploy):
    deployment = deploy(study_of(case), hospitals())
    run_from_disk(deployment, "unbroken")
    killed_at = set()

    def kills(asked):
        """Once in each stage's first exchange of a kind that fits or scores, and in round 3."""
        is_due = asked.stage.endswith(".m.0") or asked.kind in ("Score", "Tally")
        place = asked.stage, asked.kind, '"round":3' in asked.fields
        if is_due and place not in killed_at:
            killed_at.add(place)
            return True
        return False

    while not (deployment.folder / "run" / "results.json").exists():
        with suppress(Killed):
            run_from_disk(deployment, "run", kills)
    assert any(stage.endswith(".m.0") for stage, *_ in killed_at)
    assert deployment.weights() == deployment.weights("unbroken")
    broken, unbroken = (synthetic.timeless(deployment.results(out)) for out in ("run", "unbroken"))
    assert broken == unbroken


def test_it_is_saved_and_loaded(case, finished):
    _, example = case
    rows = synthetic.covered(finished.results, hospitals()).query("split == 'test'")
    risks = fedcohort.load_model(finished.folder / "models" / "m").risk(rows)
    np.testing.assert_array_equal(risks, finished.models["m"].risk(rows))
    published = synthetic.metric(finished.results, example.headline)
    assert published == pytest.approx(example.recomputed(rows, risks), abs=1e-3)


def test_it_is_validated_elsewhere(case, finished, tmp_path):
    _, example = case
    (tmp_path / "study.toml").write_text(study_text(finished.folder / "models" / "m", tmp_path))
    results = synthetic.run(tmp_path / "study.toml", hospitals()).results
    rows = synthetic.covered(results, hospitals())
    expected = example.recomputed(rows, finished.models["m"].risk(rows))
    assert synthetic.metric(results, example.headline) == pytest.approx(expected, abs=1e-3)


def test_it_is_reported(case, finished):
    _, example = case
    page = (finished.folder / "report.html").read_text()
    study = synthetic.parse(study_of(case))
    assert f"was {study.models['m'].kind_in_words(study)}" in page
    comparison = (finished.folder / "tables" / "comparison.csv").read_text()
    for arm in ("federated", "local", "pooled"):
        figure = f"{synthetic.metric(finished.results, example.headline, arm=arm):.3f}"
        assert figure in page
        assert figure in comparison
