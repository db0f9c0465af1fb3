"""A synthetic study whose outcome has several classes."""

import numpy as np

import synthetic
from synthetic import hospitals, study

CLASSES = ["home", "ward", "died"]


def graded(models, sizes=(500, 400, 300), **validation):
    table = study(models, **validation) | {"outcome": {"column": "fate", "classes": CLASSES}}
    rng, sites = np.random.default_rng(0), synthetic.with_split(hospitals(sizes))
    for frame in sites.values():
        logits = np.column_stack([0 * frame.lab, frame.lab, (frame.age - 65) / 8])
        frame["fate"] = np.array(CLASSES)[(logits + rng.gumbel(size=logits.shape)).argmax(axis=1)]
    return table, sites
