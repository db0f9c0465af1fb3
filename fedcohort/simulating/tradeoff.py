"""Accuracy against epsilon, in simulation: so that a budget can be chosen before any is spent.

Each epsilon is a whole private run in this process. Its models are then scored on the test rows
exactly, which only a simulation can do.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedcohort.simulating.simulated_sites import pooled_site
from fedcohort_core.results.results import Estimate, TradeoffPoint
from fedcohort_core.site import ranks
from fedcohort_core.site.rows import Rows
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.study import Study
from fedcohort_server.conduct import Findings
from fedcohort_strategies.outcomes.classes.problems import one_vs_rest


def measure(
    studies: Mapping[float | None, Study],
    sites: Mapping[str, Rows],
    run: Callable[[Study], Findings],
) -> list[TradeoffPoint]:
    """For each study, each model's mean and range over the repeats, on all test rows."""
    points = []
    for epsilon, variant in studies.items():
        study = variant.with_site_count(len(sites), simulated=True)
        findings, site = run(study), pooled_site(study, sites)
        site.scaling = findings.history.scaling
        models = {}
        for name, model in study.models.items():
            weights = findings.history.parameters(name)
            found = []
            for replicate in study.tested:
                rows = site.roles[replicate] == TEST
                logits = model.scores(study, weights[replicate], site.inputs(replicate, rows))
                problems = one_vs_rest(logits, site.truth[rows], np.zeros(logits.shape[1]))
                areas = [ranks.placements(p.scores, p.truth)[0].mean() for p in problems]
                found.append([np.mean(areas), problems[0].correct.mean()])
            models[name] = dict(
                zip(("auroc", "accuracy"), map(_spread, np.transpose(found)), strict=True)
            )
        points.append(TradeoffPoint(epsilon=epsilon, models=models))
    return points


def _spread(values: Any) -> Estimate | None:
    """The mean of the repeats, and the middle 95% of them."""
    if np.isnan(values).all():
        return None
    low, high = np.nanpercentile(values, [2.5, 97.5]).tolist()
    return Estimate(
        mean=round(float(np.nanmean(values)), 3), low=round(low, 3), high=round(high, 3)
    )
