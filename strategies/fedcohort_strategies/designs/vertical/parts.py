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
    """The name under which a party remembers the result of training a chunk of replicates."""
    return f"fit {model} {arm} {replicates[0]}"


def of(party: Party, line: Line) -> Part[None]:
    """A party's part in the encrypted study, as the holder or as the partner."""
    if party.name == party.study.holder:
        return _as_holder(party, line, SecretKey(), "federated")
    return _as_partner(party, line, encrypted=True)


def in_the_clear(first: Party, second: Party, arm: str) -> Party:
    """Take the same steps unencrypted, and return a copy of the holder that remembers the fits.

    first: the holder. second: the partner.
    arm: "pooled", or "partner" to leave out the holder's table.
    """
    first = replace(first, memory={})
    second.memory["bookmark"] = arrays.named(done=0)
    converse(
        lambda line: _as_holder(first, line, Clear(), arm),
        lambda line: _as_partner(second, line, encrypted=False),
    )
    return first


def share(party: Party, model: str) -> Share:
    """A party's share of a model that has been trained, ready to be saved."""
    study = party.study
    last_chunk = schedule.chunks(study, study.models[model])[-1]
    fit = party.memory[fit_name(model, "federated", last_chunk)]
    return Share(study, model, party.name, _saved_tensors(fit) | party.memory[f"pair {model}"])


def _as_holder(party: Party, line: Line, key: Key, arm: str) -> Part[None]:
    study = party.study
    bookmark = Bookmark(party.memory)
    common = yield from alignment.as_holder(line, party.rows.keys)
    _accept_alignment(party, common)
    is_test_key = np.isin(np.arange(len(common.keys)), common.key[party.rows.test])
    drawn = schedule.draw(study, common, is_test_key, party.secret)
    party.memory["drawn"] = drawn
    line.say(drawn | key.public())
    yield from bookmark.agree(line)
    terms = party.terms[:, :0] if arm == "partner" else party.terms
    holder_data = holder.Holder(party, common, terms)
    for place, name in enumerate(study.models):
        line.model = place
        yield from _train_as_holder(holder_data, name, arm, line, key, bookmark)
        party.memory[f"pair {name}"] = yield from line.hear()
    if arm == "federated":
        for name in study.models:
            yield from _train_as_holder(holder_data, name, "local", line, None, Bookmark({}))


def _train_as_holder(
    holder_data: holder.Holder, name: str, arm: str, line: Line, key: Key | None, bookmark: Bookmark
) -> Part[None]:
    party = holder_data.party
    model = party.study.models[name]
    for replicates in schedule.chunks(party.study, model):
        plan = Schedule.of(model, replicates, party.memory["drawn"])
        fit = yield from holder.Training(holder_data, plan, line, key).run(bookmark)
        if fit:
            party.memory[fit_name(name, arm, replicates)] = fit


def _as_partner(party: Party, line: Line, *, encrypted: bool) -> Part[None]:
    bookmark = Bookmark(party.memory)
    common = yield from alignment.as_partner(line, party.rows.keys)
    _accept_alignment(party, common)
    drawn = yield from line.hear()
    key = PublicKey(drawn) if encrypted else Clear()
    partner_data = partner.Partner(party, common)
    yield from bookmark.agree(line)
    for place, (name, model) in enumerate(party.study.models.items()):
        line.model = place
        chunks = schedule.chunks(party.study, model)
        for replicates in chunks:
            plan = Schedule.of(model, replicates, drawn)
            fit = yield from partner.Training(partner_data, plan, line, key).run(bookmark)
            if fit and 0 in replicates:
                party.memory[fit_name(name, "federated", replicates)] = fit
        pair = _pair(party.memory[fit_name(name, "federated", chunks[-1])])
        party.memory[f"pair {name}"] = pair
        line.say(pair)


def _pair(partner_fit: Arrays) -> Arrays:
    """A hash of the partner's share, which both shares carry to show that they belong together."""
    digest = hashlib.sha256(arrays.to_bytes(_saved_tensors(partner_fit))).digest()
    return {"pair": np.frombuffer(digest, np.uint8)}


def _saved_tensors(fit: Arrays) -> Arrays:
    """The weights of the saved replicate, which is the last of its chunk, and any encoder."""
    weights = {name: array[-1:] for name, array in fit.items() if name.startswith("weights.")}
    encoder = {name: array for name, array in fit.items() if name.startswith("encoder.")}
    return weights | encoder


def _accept_alignment(party: Party, common: Alignment) -> None:
    """Remember the common patients, or raise RefusedError if they are too few."""
    fewest = max(FEWEST_PATIENTS, party.min_cell)
    if common.patients < fewest:
        raise RefusedError(
            Refusal.FEW_IN_COMMON,
            f"The parties have {common.patients} patients in common, and need {fewest}.",
        )
    party.memory["common"] = {"key": common.key, "patient": common.patient}
