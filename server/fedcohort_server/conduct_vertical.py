"""A vertical study from its first letter to its results."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fedcohort_core import arrays, giveaways
from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.protocol import envelope
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.stages import Stage
from fedcohort_server import relay, results
from fedcohort_server.checkpoints import StageCost
from fedcohort_server.driver import Driver
from fedcohort_server.results import whole
from fedcohort_strategies.designs.vertical.requests import JointResults, Overlap, Turn
from fedcohort_strategies.designs.vertical.study import VerticalStudy
from fedcohort_strategies.outcomes.classes import metrics
from fedcohort_strategies.outcomes.classes.metrics import BY_CLASS, GAINS, METRICS

type ClearArms = Callable[[str], dict[str, tuple[Array, Array, Array]]]
"""In simulation: for a model, the summary, cuts and bins of each arm that needs the data pooled."""


def conduct_vertical(
    study: VerticalStudy, driver: Driver, clear: ClearArms | None
) -> dict[str, Any]:
    spent, sites = relay.Relay(study, driver).run(), list(map(study.party, driver.grid.sites))
    counts, at = _ask(driver, Overlap, Stage("overlap", range(0))), sites.index(study.holder)
    found: dict[str, Any] = results.heading(study, driver.grid.roll.min_cell) | {
        "holder": study.holder,
        "common_patients": whole(counts["patients"][at]),
        "sites": {
            site: {key: whole(counts[key][place]) for key in ("rows", "patients", "offered")}
            for place, site in enumerate(sites)
        },
        "training_patients": {
            key: dict(zip(study.outcome.groups, map(whole, own), strict=True))
            for key, own in zip(("saved", "split"), counts["trained"][at], strict=True)
        },
        "omitted_terms": {},
        "notes": list(_notes(study)),
        "models": {},
    }
    for place, name in enumerate(() if study.predicts else study.models):
        answer = _ask(driver, JointResults, Stage("joint_results", range(0), name))
        own = {key: array[at] for key, array in answer.items()}
        if not np.isnan(own["thresholds"]).any():
            classes, thresholds = results.output_classes(study), own["thresholds"].tolist()
            found["thresholds"] = dict(zip(classes, thresholds, strict=True))
        found["models"][name] = _model(study, own, clear(name) if clear else {}) | {
            "rounds": int(spent[place, relay.TURNS]) // 2,
            "train_seconds": float(spent[place, relay.SECONDS]),
        }
    if study.privacy and not study.predicts:
        found["privacy"] = {"sites": {study.holder: {"epsilon": study.privacy.epsilon, "delta": 0}}}
    letters = [
        {"model": name, "kind": Turn.__name__, "what": f"{party}'s letters", "form": "relay"}
        | {"messages": int(own[relay.TURNS]) // 2, "bytes": int(own[relay.BYTES + side])}
        for name, own in zip([*study.models, ""], spent, strict=True)
        for side, party in enumerate((study.holder, study.partner))
        if own[relay.TURNS]
    ]
    return found | {"releases": letters + results.releases(driver.grid.plan, driver.costs)}


def _ask(driver: Driver, kind: type[Request], stage: Stage) -> Arrays:
    messages = envelope.address(kind(stage=stage.name), driver.grid.get_node_ids())
    (reply,) = driver.grid.send_and_receive(messages)
    driver.costs.setdefault(stage.name, StageCost()).asked[kind.__name__] = 1
    return arrays.from_bytes(envelope.body_of(reply))


def _model(
    study: VerticalStudy, own: Arrays, clear: dict[str, tuple[Array, Array, Array]]
) -> dict[str, Any]:
    def scopes(estimates: metrics.Estimates) -> dict[str, Any]:
        """The contract's three scopes are one here, since one party has every outcome."""
        return {"all": estimates, "within": estimates, "sites": {study.holder: estimates}}

    arms = {
        a: (own["summary"][at], own["cuts"][at], own["bins"][at])
        for at, a in enumerate(("federated", "local"))
    }
    classes, features = study.outcome.groups, study.table_of(study.holder).features
    loss = [line[~np.isnan(line)].tolist() for line in own["loss"]]
    gain = {"gain": scopes(metrics.estimates(GAINS, own["gain"]))}
    if "local" not in study.validation.compare:
        del arms["local"], gain["gain"]
    arms |= clear
    return gain | {
        "type": "vertical",
        "metrics": {arm: scopes(metrics.estimates(METRICS, s)) for arm, (s, *_) in arms.items()},
        "curves": {
            arm: results.curves(study, cuts, bins)
            for arm, (_, cuts, bins) in arms.items()
            if not np.isnan(bins).any()
        },
        "confusion": {
            true: dict(zip(classes, map(whole, row), strict=True))
            for true, row in zip(classes, own["confusion"], strict=True)
        },
        "classes": {
            c: metrics.estimates(BY_CLASS, s) for c, s in zip(classes, own["classes"], strict=True)
        },
        "loss": dict(zip(("training", "validation"), loss, strict=True)),
        "kept_epoch": whole(float(own["kept_epoch"])),
        "cautions": [
            f'"{name}" alone nearly gives the outcome (AUROC {area:.2f} for a class). If it is '
            "part of the diagnosis, or recorded after it, leave it out."
            for name, area in zip(features, own["alone"], strict=True)
            if area >= giveaways.THRESHOLD
        ],
    }


def _notes(study: VerticalStudy) -> Iterator[str]:
    if study.shows_labels:
        yield f"The encoder was trained, so {study.partner} could work out the outcomes."
    if study.privacy and not study.predicts:
        yield (
            f"Only the outcomes are private, by randomised response at epsilon "
            f"{study.privacy.epsilon:g}. These results are measured on the randomised ones, "
            f"which understates the model; {study.holder} has the true ones."
        )
