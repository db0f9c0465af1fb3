"""Each party's whole part in a vertical study: align the patients, then train every model.

What a chunk of replicates ends with is kept in the party's memory, under `fit_name`.
"""

import hashlib
from dataclasses import replace

import numpy as np

from fedcohort_core import arrays
from fedcohort_core.arrays import Arrays
from fedcohort_core.protocol.refusals import Refusal, RefusedError
from fedcohort_strategies.designs.vertical import alignment
from fedcohort_strategies.designs.vertical.alignment import Alignment
from fedcohort_strategies.designs.vertical.conversation import Bookmark, Line, Part, converse
from fedcohort_strategies.designs.vertical.encryption.products import (
    Clear,
    Key,
    PublicKey,
    SecretKey,
)
from fedcohort_strategies.designs.vertical.party import Party
from fedcohort_strategies.designs.vertical.share import Share
from fedcohort_strategies.designs.vertical.training import holder, partner, schedule
from fedcohort_strategies.designs.vertical.training.schedule import FEWEST_PATIENTS, Schedule


def fit_name(model: str, arm: str, replicates: list[int]) -> str:
    return f"fit {model} {arm} {replicates[0]}"


def of(party: Party, line: Line) -> Part[None]:
    if party.name == party.study.holder:
        return _as_holder(party, line, SecretKey(), "federated")
    return _as_partner(party, line, encrypted=True)


def in_the_clear(first: Party, second: Party, arm: str) -> Party:
    """The holder, after the same steps unencrypted: "pooled", or "partner" without its table."""
    first = replace(first, memory={})
    second.memory["bookmark"] = arrays.named(done=0)
    converse(
        lambda line: _as_holder(first, line, Clear(), arm),
        lambda line: _as_partner(second, line, encrypted=False),
    )
    return first


def share(party: Party, model: str) -> Share:
    study = party.study
    fit = party.memory[
        fit_name(model, "federated", schedule.chunks(study, study.models[model])[-1])
    ]
    return Share(study, model, party.name, _saved(fit) | party.memory[f"pair {model}"])


def _as_holder(party: Party, line: Line, key: Key, arm: str) -> Part[None]:
    study, rows, bookmark = party.study, party.rows, Bookmark(party.memory)
    common = _enough(party, (yield from alignment.as_holder(line, rows.keys)))
    test = np.bincount(common.key[rows.test] + 1, minlength=len(common.keys) + 1)[1:] > 0
    party.memory["drawn"] = drawn = schedule.draw(study, common, test, party.secret)
    line.say(drawn | key.public())
    yield from bookmark.agree(line)
    own = holder.Holder(party, common, party.terms[:, :0] if arm == "partner" else party.terms)
    for line.model, name in enumerate(study.models):
        yield from _train(own, name, arm, line, key, bookmark)
        party.memory[f"pair {name}"] = yield from line.hear()
    for name in study.models if arm == "federated" else ():
        yield from _train(own, name, "local", line, None, Bookmark({}))


def _train(
    own: holder.Holder, name: str, arm: str, line: Line, key: Key | None, bookmark: Bookmark
) -> Part[None]:
    memory, study = own.party.memory, own.party.study
    for replicates in schedule.chunks(study, study.models[name]):
        plan = Schedule.of(study.models[name], replicates, memory["drawn"])
        if fit := (yield from holder.Training(own, plan, line, key).run(bookmark)):
            memory[fit_name(name, arm, replicates)] = fit


def _as_partner(party: Party, line: Line, *, encrypted: bool) -> Part[None]:
    study, memory, bookmark = party.study, party.memory, Bookmark(party.memory)
    common = _enough(party, (yield from alignment.as_partner(line, party.rows.keys)))
    drawn = yield from line.hear()
    key, own = PublicKey(drawn) if encrypted else Clear(), partner.Partner(party, common)
    yield from bookmark.agree(line)
    for line.model, (name, model) in enumerate(study.models.items()):
        for replicates in schedule.chunks(study, model):
            training = partner.Training(own, Schedule.of(model, replicates, drawn), line, key)
            if (fit := (yield from training.run(bookmark))) and 0 in replicates:
                memory[fit_name(name, "federated", replicates)] = fit
        saved = arrays.to_bytes(_saved(memory[fit_name(name, "federated", replicates)]))
        pair = {"pair": np.frombuffer(hashlib.sha256(saved).digest(), np.uint8)}
        memory[f"pair {name}"] = pair
        line.say(pair)


def _saved(fit: Arrays) -> Arrays:
    """The saved replicate is the last of its chunk."""
    weights = {name: array[-1:] for name, array in fit.items() if name.startswith("weights.")}
    return weights | {name: array for name, array in fit.items() if name.startswith("encoder.")}


def _enough(party: Party, common: Alignment) -> Alignment:
    if common.patients < (fewest := max(FEWEST_PATIENTS, party.min_cell)):
        raise RefusedError(
            Refusal.FEW_IN_COMMON,
            f"The parties have {common.patients} patients in common, and need {fewest}.",
        )
    party.memory["common"] = {"key": common.key, "patient": common.patient}
    return common
