"""Accuracy against epsilon, in simulation: so that a budget can be chosen before any is spent.

Each epsilon is a whole private run in this process. Its models are then scored on the test rows
exactly, which only a simulation can do.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedcohort.simulating.simulated_sites import pooled_site
from fedcohort_core.arrays import Array
from fedcohort_core.results.results import Estimate, TradeoffPoint
from fedcohort_core.site import ranks
from fedcohort_core.site.rows import Rows
from fedcohort_core.site.site import Site
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.study import Study
from fedcohort_server.conduct import Findings
from fedcohort_strategies.outcomes.classes.problems import one_vs_rest


def measure(
    studies: Mapping[float | None, Study],
    sites: Mapping[str, Rows],
    run: Callable[[Study], Findings],
) -> list[TradeoffPoint]:
    """Run each epsilon's study, and measure each model on all sites' test rows."""
    points = []
    for epsilon, variant in studies.items():
        study = variant.with_site_count(len(sites), simulated=True)
        findings = run(study)
        site = pooled_site(study, sites)
        site.scaling = findings.history.scaling
        models = {
            name: _test(study, name, findings.history.parameters(name), site)
            for name in study.models
        }
        points.append(TradeoffPoint(epsilon=epsilon, models=models))
    return points


def _test(study: Study, model: str, weights: Array, site: Site) -> dict[str, Estimate | None]:
    """Estimate a model's AUROC and accuracy over the repeats. weights: [replicate, parameter]."""
    family = study.models[model]
    aurocs = []
    accuracies = []
    for replicate in study.tested:
        rows = site.roles[replicate] == TEST
        logits = family.scores(study, weights[replicate], site.inputs(replicate, rows))
        problems = one_vs_rest(logits, site.truth[rows], np.zeros(logits.shape[1]))
        class_aurocs = []
        for problem in problems:
            positive_placements, _ = ranks.placements(problem.scores, problem.truth)
            class_aurocs.append(positive_placements.mean())
        aurocs.append(np.mean(class_aurocs))
        accuracies.append(problems[0].correct.mean())
    auroc, accuracy = np.array([aurocs, accuracies])
    return {"auroc": _spread(auroc), "accuracy": _spread(accuracy)}


def _spread(values: Any) -> Estimate | None:
    """The mean of the repeats, and the middle 95% of them."""
    if np.isnan(values).all():
        return None
    low, high = np.nanpercentile(values, [2.5, 97.5]).tolist()
    return Estimate(
        mean=round(float(np.nanmean(values)), 3), low=round(low, 3), high=round(high, 3)
    )
