"""A study from its first count to its results."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.errors import InputError
from fedcohort_core.protocol import stages
from fedcohort_core.protocol.plan import Release
from fedcohort_core.saved.saved_model import MISIMPUTES, SavedModel
from fedcohort_core.site.splits import untested_classes
from fedcohort_core.study.encoding import Scaling
from fedcohort_core.study.study import Study
from fedcohort_server import results
from fedcohort_server.checkpoints import StageCost
from fedcohort_server.driver import Driver
from fedcohort_strategies.outcomes.classes import heterogeneity, metrics
from fedcohort_strategies.outcomes.classes.evaluate import Evaluate
from fedcohort_strategies.outcomes.classes.gain import Differences, Gain
from fedcohort_strategies.outcomes.classes.learning import LearningCurves
from fedcohort_strategies.outcomes.classes.metrics import GAINS, METRICS
from fedcohort_strategies.outcomes.classes.scores import shared_thresholds
from fedcohort_strategies.prepare import oddities, table_results
from fedcohort_strategies.prepare.census import Census, Counts
from fedcohort_strategies.prepare.coverage import Cover, Coverage
from fedcohort_strategies.prepare.quantiles import Quantiles
from fedcohort_strategies.prepare.standardise import Moments, Standardise
from fedcohort_strategies.prepare.table_one import Description, TableOne
from fedcohort_strategies.training import prepare, train

type Pooled = Callable[[str], Array]
"""In simulation: a model's weights, [replicate, parameter], as trained on all rows together."""


@dataclass(frozen=True)
class Findings:
    """results: the content of results.json. weights: each model's, [replicate, parameter]."""

    results: dict[str, Any]
    weights: dict[str, Array]
    scaling: Scaling | None

    def models(self, study: Study) -> dict[str, SavedModel]:
        """None in a vertical study, whose parties keep the shares."""
        if self.scaling is None:
            return {}
        return {n: SavedModel.of(study, n, own[0], self.scaling) for n, own in self.weights.items()}


def conduct(
    study: Study, driver: Driver, pooled: Pooled | None, saved: SavedModel | None = None
) -> Findings:
    """saved: the model, if the study validates one and trains none."""
    sites = driver.grid.sites
    census = Census(study, stages.of_study(study, "census"))
    counts = driver.run(census, Counts(driver.grid.roll.min_cell))
    untested = untested_classes(study, counts.trained, counts.min_cell)
    cover = Cover(study, stages.of_study(study, "coverage"))
    coverage = driver.run(cover, Coverage(counts.min_cell, untested))
    table = _table_one(study, driver, counts.min_cell) if study.report.table_one else None
    votes = driver.run(
        oddities.SiteOutlierCheck(study, stages.of_study(study, "oddities")), oddities.Votes()
    )
    if saved:
        adoption = Standardise(study, stages.of_study(study, "scaling"))
        moments = driver.run(adoption, Moments.given(counts.min_cell, saved.scaling))
    else:
        moments = prepare(study, driver.run, counts.min_cell)
    if not moments.factor[0].any():
        raise InputError(
            f"No feature is left: each is constant, missing too often, or held by fewer than "
            f"{counts.min_cell} training patients."
        )
    found = results.outline(study, sites, counts, coverage, moments)
    thresholds = shared_thresholds(study, moments.scaling)
    found["thresholds"] = dict(zip(results.output_classes(study), thresholds.tolist(), strict=True))
    found["odd_features"] = oddities.at_some_site(study, votes)
    found["table_one"] = table and table_results.table(study, sites, table)
    for site, patients in zip(sites, table.site_patients if table else (), strict=False):
        found["sites"][site]["patients"] = results.whole(patients)
    weights = {}
    for name in study.models:
        if saved:
            weights[name], entry = saved.weights[None], _untrained(saved)
        else:
            weights[name], entry = trained(study, name, driver, moments.scaling)
        entry |= _test(study, name, driver, coverage, thresholds, weights[name], pooled)
        entry["cautions"] += results.cautions(study, entry["metrics"]["federated"], moments.scaling)
        found["models"][name] = entry
    found["releases"] = results.releases(driver.grid.plan, driver.costs)
    return Findings(found, weights, moments.scaling)


def _table_one(study: Study, driver: Driver, min_cell: int) -> Description:
    search = Quantiles(study, stages.of_study(study, "table_quantiles"))
    quartiles = search.quantiles(driver.run(search, search.initial(min_cell))).reshape(-1, 3)
    return driver.run(
        TableOne(study, stages.of_study(study, "table")), Description(min_cell, quartiles)
    )


def _untrained(saved: SavedModel) -> dict[str, Any]:
    settings = saved.study.models[saved.name]
    origin = {"type": settings.type, "strategy": settings.strategy, "trained_in": saved.study.name}
    cautions = [MISIMPUTES] if saved.may_misimpute else []
    return origin | {"rounds": 0, "train_seconds": 0, "bytes_sent": 0, "cautions": cautions}


def trained(
    study: Study, name: str, driver: Driver, scaling: Scaling
) -> tuple[Array, dict[str, Any]]:
    """All replicates' weights, and what the results say of their training."""
    weights, cautions, described = [], [], None
    for chunk in train(study, name, driver.run, scaling):
        weights.append(chunk.weights)
        cautions += chunk.method.cautions(chunk.state)
        if described is None:
            described = chunk.method.describe(chunk.state, chunk.weights[0], chunk.scaling)
            described |= results.selection(study, name, chunk.selected)
    spent = [
        release
        for release in driver.grid.plan.values()
        if release.stage.model == name and release.stage.kind in stages.FITTING
    ]
    costs = [driver.costs[stage] for stage in {release.stage.name for release in spent}]
    return np.concatenate(weights), {
        "type": study.models[name].type,
        "strategy": study.models[name].strategy,
        "rounds": sum(effort.exchanges for effort in costs),
        "train_seconds": sum(effort.seconds for effort in costs),
        "bytes_sent": _bytes_sent(driver, spent),
        **(described or {}),
        "cautions": list(dict.fromkeys(cautions)),
    }


def _bytes_sent(driver: Driver, releases: Iterable[Release]) -> int:
    return sum(r.bytes * driver.costs[r.stage.name].asked[r.request.wire_name] for r in releases)


def _test(
    study: Study,
    name: str,
    driver: Driver,
    coverage: Coverage,
    thresholds: Array,
    weights: Array,
    pooled: Pooled | None,
) -> dict[str, Any]:
    sites, found = driver.grid.sites, dict[str, Any](metrics={}, curves={}, heterogeneity={})
    for stage in stages.evaluation(study, name):
        sent = weights if stage.arm == "federated" else None
        if pooled and stage.arm == "pooled":
            sent = pooled(name)
        method = Evaluate(study, stage)
        assessed = driver.run(method, method.initial(coverage, thresholds, sent))
        if stage.arm == "federated":
            federated = assessed
        overall = {"all": metrics.estimates(METRICS, assessed.overall)}
        found["metrics"][stage.arm] = overall | results.by_site(METRICS, assessed, sites)
        found["curves"][stage.arm] = results.curves(study, assessed.cuts, assessed.bins)
        found["heterogeneity"][stage.arm] = heterogeneity.across_sites(assessed.sites)
    for stage in stages.gains(study, name):
        gained = driver.run(Gain(study, stage), Differences())
        found[stage.result] = results.by_site(GAINS, gained, sites)
    found["subgroups"] = {}
    for stage, subgroup in zip(stages.subgroups(study, name), study.subgroups, strict=True):
        method = Evaluate(study, stage)
        overall_only = driver.run(method, method.initial_for_subgroup(coverage, federated)).overall
        found["subgroups"][subgroup.name] = metrics.estimates(METRICS, overall_only)
    found["learning"] = None
    trace = driver.costs.get(stages.training(study, name)[0].name, StageCost()).trace
    if trace and found["metrics"]["federated"]["all"]["auroc"]:
        rounds, first = sorted(trace), stages.training(study, name)[0]
        own = (release for release in driver.grid.plan.values() if release.stage == first)
        size = _bytes_sent(driver, own) // len(first.replicates)
        curves = LearningCurves(study, stages.learning(study, name))
        kept = np.stack([trace[round] for round in rounds])
        traced = driver.run(curves, curves.initial(kept, federated.totals["rows"][0]))
        found["learning"] = results.learning(rounds, traced.curves) | {"accuracy_step": traced.step}
        found["learning"]["bytes_sent"] = [size * round // rounds[-1] for round in rounds]
    return found
