"""A private study from its first noisy count to its results."""

from dataclasses import replace
from typing import Any

from fedcohort_core.arrays import Array, pack, unpack
from fedcohort_core.disclosure import blur
from fedcohort_core.protocol import stages
from fedcohort_core.protocol.plan import Plan
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.study.study import Study
from fedcohort_server import results
from fedcohort_server.conduct import Findings, trained
from fedcohort_server.driver import Driver
from fedcohort_server.results import whole
from fedcohort_strategies.designs.private import budget, census, noisy_results
from fedcohort_strategies.designs.private.centring import Centres, Centring
from fedcohort_strategies.designs.private.evaluate import PrivateEvaluate


def conduct_private(study: Study, driver: Driver) -> Findings:
    sites, plan = driver.grid.sites, driver.grid.plan
    counting = stages.of_study(study, "private_census")
    patients = driver.run(census.PrivateCensus(study, counting), census.NoisySizes()).patients
    found = _outline(study, driver, patients, _noise(plan, counting))
    if study.report.table_one:
        stage = stages.of_study(study, "private_table")
        cells = driver.run(census.PrivateTable(study, stage), census.NoisyCells())
        found["table_one"] = noisy_results.table(study, sites, cells, _noise(plan, stage))
    stage = stages.of_study(study, "private_centring")
    declared = unpack(Centres, pack(census.scaling(study, patients)))
    declared = replace(declared, noise=_noise(plan, stage))
    scaling, weights = driver.run(Centring(study, stage), declared), {}
    for name in study.models:
        weights[name], entry = trained(study, name, driver, scaling)
        (stage,) = stages.evaluation(study, name)
        method, noise = PrivateEvaluate(study, stage), _noise(plan, stage)
        total = noise * (1 if study.shares_noise else len(sites) ** 0.5)
        signal = float(patients[:, 0, 1].sum(axis=0).min() / total)
        bands = driver.run(method, method.initial(weights[name], scaling, signal))
        thresholds = blur(bands.thresholds[0], 4).tolist()
        found["thresholds"] = dict(zip(results.output_classes(study), thresholds, strict=True))
        found["models"][name] = entry | {
            "metrics": {"federated": noisy_results.arm(study, sites, bands, noise)},
            "curves": {"federated": {}},
            "heterogeneity": {},
            "subgroups": {},
            "learning": None,
        }
    found["releases"] = results.releases(plan, driver.costs)
    return Findings(found, weights, scaling)


def _noise(plan: Plan, stage: Stage) -> float:
    return max(release.noise for release in plan.values() if release.stage == stage)


def _outline(study: Study, driver: Driver, patients: Array, noise: float) -> dict[str, Any]:
    assert study.privacy
    sites, classes = driver.grid.sites, list(study.outcome.groups)
    sizes = noisy_results.shown(patients[:, 0].sum(axis=(1, 2)), noise * (2 * len(classes)) ** 0.5)
    counts = noisy_results.shown(patients[:, 0, 0].sum(axis=0), noise * len(sites) ** 0.5)
    everyone = float(noisy_results.shown(patients[:, 0].sum(), noise * patients[:, 0].size ** 0.5))
    training = patients[:, 0, 0]
    trained_total = float(noisy_results.shown(training.sum(), noise * training.size**0.5))
    trained_on = dict(zip(classes, map(whole, counts), strict=True))
    spent = {}
    for site, size in zip(sites, census.site_sizes(patients), strict=True):
        epsilon, history = budget.spent(study, float(size))
        spent[site] = {
            "epsilon": epsilon,
            "delta": study.privacy.delta,
            "history": [spend._asdict() for spend in history],
        }
    notes = ["Every count and result carries noise; one that the noise has swamped is withheld."]
    if study.simulated:
        notes.append("A simulation is not private, since its noise follows from the seed.")
    if study.replicates > 1:
        notes.append(
            f"The {study.replicates} repeats are what-if reruns, each with the whole budget. A "
            "deployment makes one, and the intervals are those of one."
        )
    if study.shares_noise:
        notes.append(
            "The noise is shared: the guarantee holds only if every site adds its part honestly "
            "and keeps it secret."
        )
    return results.heading(study, driver.grid.roll.min_cell) | {
        "sites": {
            site: {"rows": whole(n), "patients": whole(n), "excluded": None}
            for site, n in zip(sites, sizes, strict=True)
        },
        "training_patients": {"saved": trained_on, "split": trained_on},
        "totals": {
            "rows": None,
            "patients": whole(everyone),
            "training_patients": whole(trained_total),
        },
        "privacy": {"noise": study.privacy.noise, "patients": whole(everyone), "sites": spent},
        "table_one": None,
        "attrition": None,
        "omitted_terms": {},
        "quantiles": {},
        "notes": notes,
        "models": {},
    }
