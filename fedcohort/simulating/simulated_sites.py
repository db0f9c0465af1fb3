"""The hospitals of a simulation, and the pooled site that only a simulation can have."""

import hashlib
import logging
import os
from collections.abc import Callable, Mapping
from itertools import accumulate
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from fedcohort_client.connection import Connection
from fedcohort_client.hospital import Hospital
from fedcohort_client.policy import Policy
from fedcohort_client.state.store import Store
from fedcohort_core.arrays import Array
from fedcohort_core.errors import InputError
from fedcohort_core.protocol.kit import Kit
from fedcohort_core.protocol.secure_sum import OutOfRangeError
from fedcohort_core.site.rows import Rows, concatenate
from fedcohort_core.site.site import MIN_CELL, Site
from fedcohort_core.site.splits import untested_classes
from fedcohort_core.study.study import Study
from fedcohort_strategies.prepare.alone import train_alone
from fedcohort_strategies.prepare.census import training_patients


def secret_of(study: Study, site: str) -> bytes:
    """Derive a site's secret from the study's seed, so that a simulation can be repeated."""
    return hashlib.sha256(repr((study.validation.seed, site.casefold())).encode()).digest()


def hospital(study: Study, kit: Kit, rows: Rows, homes: Path | None = None) -> Hospital:
    """Make a simulated hospital, with a temporary store and a policy that allows any study.

    homes: where each site has a folder for its own results, if they are wanted.
    """
    policy = Policy(
        min_other_sites=0, allow_own_model=True, allow_shared_noise=True, allow_label_gradients=True
    )
    store = Store.temporary(secret_of(study, kit.name))
    return Hospital(kit, study, policy, store, lambda: rows, homes and homes / kit.name)


def attend(study: Study, kit: Kit, rows: Rows, homes: Path | None, level: int) -> None:
    """Take part in one run, as a site's process. level: below it the site says nothing."""
    logging.basicConfig(level=level, format="%(message)s")
    logging.getLogger("flwr").propagate = False
    Connection(hospital(study, kit, rows, homes), through_proxy=False).serve(once=True)


def pooled_site(study: Study, sites: Mapping[str, Rows]) -> Site:
    """Make one site that has every eligible site's rows, and the same splits."""
    eligible = [name for name, rows in sites.items() if study.has_enough_cases(rows)]
    names = sorted(eligible, key=str.casefold)
    study = study.with_site_count(0)
    site_rows = [sites[name] for name in names]
    site_roles = [study.draw_roles(sites[name], secret_of(study, name)) for name in names]
    site = Site(
        study,
        concatenate(site_rows),
        secret_of(study, ""),
        roles=np.hstack(site_roles),
        parts=list(accumulate(map(len, site_rows), initial=0)),
    )
    site.keep_in_training(untested_classes(study, training_patients(site), MIN_CELL))
    return site


def train_pooled(study: Study, sites: Mapping[str, Rows]) -> dict[str, Array | None]:
    """Train each model at the pooled site. Returns its weights, or None if they diverged."""
    site = pooled_site(study, sites)
    weights: dict[str, Array | None] = dict.fromkeys(study.models)
    with threadpool_limits(1), np.errstate(over="ignore", invalid="ignore"):
        for model in study.models:
            try:
                weights[model] = train_alone(site, model, MIN_CELL)
            except OutOfRangeError:
                break
    return weights


def when_idle[T](job: Callable[[], T]) -> T:
    """Run a job in a process that gives way to the sites, so as not to slow their rounds."""
    os.nice(19)
    return job()


def pooled_weights(weights: Mapping[str, Array | None], model: str) -> Array:
    """Pick one model's pooled weights. Raises InputError if they diverged."""
    if (model_weights := weights[model]) is None:
        raise InputError(f"The pooled weights of {model} diverged; lower its learning_rate.")
    return model_weights
