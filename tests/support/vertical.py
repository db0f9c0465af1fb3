"""Small vertical studies, and their two parties in this process.

Without TenSEAL, a test module that imports this one is skipped.
"""

import tomllib

import numpy as np
import pandas as pd
import pytest

from optional import NO_TENSEAL

pytest.importorskip("tenseal", reason=NO_TENSEAL)

import synthetic
from fedcohort import examples
from fedcohort.simulating.simulated_sites import secret_of
from fedcohort.simulating.site_data import read_parties
from fedcohort_strategies.designs.vertical import parts
from fedcohort_strategies.designs.vertical.conversation import Speaker
from fedcohort_strategies.designs.vertical.party import Party


def two_tables(rows=150, repeats=2, **model):
    table = synthetic.study({"m": {"type": "vertical", "epochs": 3, **model}}, id="id")
    table["features"]["gene"] = synthetic.number()
    table["parties"] = {"clinic": ["died", "age", "ward"], "lab": ["lab", "gene"]}
    table["validation"] = {"repeats": repeats}
    frame = synthetic.patients(rows, 0).assign(id=[f"P{at:03}" for at in range(rows)])
    frame["gene"] = np.random.default_rng(1).normal(size=rows) + frame.died
    frame.loc[::7, ["age", "gene"]] = np.nan
    lab = frame[["id", "lab", "gene"]].sample(frac=1, random_state=0)
    return table, {"clinic": frame[["id", "died", "age", "ward"]], "lab": lab}


def with_scans(folder, size=32, **model):
    """folder: of the synthetic example. The outcome is rare, as the gradient-norm test needs."""
    table = tomllib.loads(examples.HEART_STUDY.with_name("scans-synthetic.toml").read_text())
    table["outcome"] = {"column": "group", "positive": ["Demented"]}
    table["outcome"]["negative"] = ["Healthy", "Impaired"]
    table["features"]["t1"]["size"] = size
    table["models"] = {"m": table["models"]["joint"] | {"epochs": 3} | model}
    table["validation"] = {"repeats": 1}
    return table, {"clinic": pd.read_csv(folder / "clinic.csv"), "imaging": folder / "imaging.csv"}


def parties(table, data):
    study = synthetic.parse(table)
    rows = read_parties(study, data)
    return [Party(study, n, rows[n], secret_of(study, n)) for n in (study.holder, study.partner)]


def talk(holder, partner, turns=10**6):
    """Returns the holder's letters, as the partner opens them. turns: until it breaks off."""
    one, other = (Speaker(lambda line, p=p: parts.of(p, line)) for p in (holder, partner))
    heard, letters = [], b""
    for turn in range(turns):
        if one.done and other.done:
            break
        letters = (one, other)[turn % 2].turn(letters)
        heard += [letters] * (turn % 2 == 0)
    return heard


def layer_weights(holder, partner):
    return sum(parts.share(p, "m").tensors["weights.share"] for p in (holder, partner))
