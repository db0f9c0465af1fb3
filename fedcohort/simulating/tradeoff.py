"""Accuracy against epsilon, in simulation: so that a budget can be chosen before any is spent.

Each epsilon is a whole private run in this process. Its models are then scored on the test rows
exactly, which only a simulation can do.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedcohort.simulating.simulated_sites import pooled_site
from fedcohort_core.errors import InputError
from fedcohort_core.site import ranks
from fedcohort_core.site.rows import Rows
from fedcohort_core.site.splits import TEST
from fedcohort_core.study.study import Study
from fedcohort_server.conduct import Findings
from fedcohort_strategies.outcomes.classes.problems import one_vs_rest

MOST_EPSILONS = 20


def variants(study: Study, epsilons: Sequence[float]) -> list[Study]:
    """The study at each epsilon, and last with no privacy."""
    if not study.noised or len(epsilons) > MOST_EPSILONS:
        raise InputError(
            f"Give up to {MOST_EPSILONS} epsilons, for a horizontal study with [privacy]."
        )
    table = study.model_dump(exclude_unset=True)
    private = [table | {"privacy": table["privacy"] | {"epsilon": e}} for e in sorted(epsilons)]
    return [*(Study.from_table(own, "--epsilons") for own in private), study.without_privacy()]


def measure(
    studies: list[Study], sites: Mapping[str, Rows], run: Callable[[Study], Findings]
) -> list[dict[str, Any]]:
    """For each study, each model's mean and range over the repeats, on all test rows."""
    points = []
    for study in (study.with_site_count(len(sites), simulated=True) for study in studies):
        findings, site = run(study), pooled_site(study, sites)
        assert findings.scaling
        site.scaling = findings.scaling
        models = {}
        for name, weights in findings.weights.items():
            found = []
            for replicate in study.tested:
                rows = site.roles[replicate] == TEST
                logits = study.network(name).logits(
                    weights[replicate], site.inputs(replicate, rows)
                )
                problems = one_vs_rest(logits, site.truth[rows], np.zeros(logits.shape[1]))
                areas = [ranks.placements(p.scores, p.truth)[0].mean() for p in problems]
                found.append([np.mean(areas), problems[0].correct.mean()])
            models[name] = dict(
                zip(("auroc", "accuracy"), map(_spread, np.transpose(found)), strict=True)
            )
        points.append({"epsilon": study.privacy and study.privacy.epsilon, "models": models})
    return points


def _spread(values: Any) -> dict[str, float] | None:
    if np.isnan(values).all():
        return None
    figures = np.nanmean(values), *np.nanpercentile(values, [2.5, 97.5])
    return {
        key: round(float(f), 3) for key, f in zip(("mean", "low", "high"), figures, strict=True)
    }
