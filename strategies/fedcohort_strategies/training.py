"""From rows to weights: the same steps for a federation and for one site alone."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from inspect import getmembers, isclass
from typing import Any, NamedTuple

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.protocol import stages
from fedcohort_core.protocol.method import Run, Trainer, fit_alone
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.site.site import Site
from fedcohort_core.study.encoding import Scaling
from fedcohort_core.study.study import Study
from fedcohort_strategies.dense.intercepts import Intercepts
from fedcohort_strategies.prepare.quantiles import Quantiles
from fedcohort_strategies.prepare.standardise import Moments, Standardise
from fedcohort_strategies.selection.screening import Screening
from fedcohort_strategies.selection.selection import Ballot, Selection


def trainer(study: Study, stage: Stage) -> Trainer[Any]:
    """The trainer that the module of the strategy's name defines."""
    homes = {"newton": "regression", "fedma": "models.mlp"}
    home = homes.get(study.models[stage.model].strategy, "averaging")
    package = f"{__package__}.{'designs.private.training' if study.privacy else home}"
    module = import_module(f"{package}.{study.models[stage.model].strategy}")
    own = (kind for _, kind in getmembers(module, isclass) if kind.__module__ == module.__name__)
    (strategy,) = (kind for kind in own if issubclass(kind, Trainer))
    return strategy(study, stage)


def prepare(study: Study, run: Run, min_cell: int) -> Moments:
    """Fit the preprocessing of every replicate."""
    search = Quantiles(study, stages.of_study(study, "quantiles"))
    quantiles = search.quantiles(run(search, search.initial(min_cell)))
    return run(Standardise(study, stages.of_study(study, "scaling")), Moments(min_cell, quantiles))


class Trained(NamedTuple):
    """One chunk of replicates. weights: [replicate, parameter], ready for use.

    scaling: without the terms not selected. selected: [replicate of the study, feature].
    """

    method: Trainer[Any]
    state: Any
    weights: Array
    scaling: Scaling
    selected: Array | None


def train(study: Study, model: str, run: Run, scaling: Scaling) -> Iterator[Trained]:
    first, selected = None, None
    if choosing := stages.selection(study, model):
        selection = Selection(study, choosing)
        ballot = run(selection, _first_ballot(selection, run, scaling))
        scaling = replace(scaling, factor=scaling.factor * selection.terms(ballot))
        selected = ballot.chosen
    for stage in stages.training(study, model):
        method = trainer(study, stage)
        state = method.fit(run, scaling, first)
        first, weights = first or state, method.weights(state)
        if study.models[model].balance != "none":
            refit = Intercepts(study, replace(stage, kind="intercepts"))
            weights = method.network.shifted(weights, run(refit, refit.initial(weights)).shift)
        yield Trained(method, state, weights, scaling, selected)


def _first_ballot(selection: Selection, run: Run, scaling: Scaling) -> Ballot:
    """With the features already chosen, unless the sites are to vote on them."""
    study, chosen, start = selection.study, [], np.empty(0)
    for stage in stages.screening(study, selection.stage.model):
        screening = Screening(study, stage)
        fit = run(screening, screening.initial(scaling, start))
        chosen.append(selection.searched(fit, stage.replicates, scaling))
        start = fit.gram
    ballot = selection.initial(scaling.factor)
    return replace(ballot, chosen=np.concatenate(chosen) & ballot.available) if chosen else ballot


def train_alone(site: Site, model: str, min_cell: int) -> Array:
    """[replicate, parameter], from this site's rows and nothing else."""
    run, scaling = partial(fit_alone, site=site), None
    with suppress(KeyError):
        scaling = site.scaling
    scaling = scaling or prepare(site.study, run, min_cell).scaling
    return np.concatenate([chunk.weights for chunk in train(site.study, model, run, scaling)])
