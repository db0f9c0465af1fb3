"""Studies on the public data."""

import pandas as pd

from synthetic import number


def _category(*levels, **more):
    return {"type": "category", "levels": list(levels), **more}


def flamby(folder, models):
    frame = pd.read_csv(folder / "uci-heart" / "flamby-split.csv")
    study = {
        "name": "flamby-heart",
        "outcome": {"column": "num", "positive": [1, 2, 3, 4], "negative": [0]},
        "features": {
            "age": number(25, 85),
            "sex": _category(0, 1),
            "cp": _category(1, 2, 3, 4),
            "trestbps": number(80, 210, missing=[0]),
            "chol": number(0, 650),
            "fbs": _category(0, 1),
            "restecg": _category(0, 1, 2),
            "thalach": number(60, 210),
            "exang": _category(0, 1),
            "oldpeak": number(-3, 7),
        },
        "models": models,
        "validation": {"split": {"column": "split", "test": ["test"]}, "compare": []},
    }
    return study, dict(list(frame.groupby("site")))


def mexico(folder, models):
    frame = pd.read_csv(folder / "covid-mexico" / "admissions.csv", dtype={"ENTIDAD_UM": str})
    conditions = {name: _category(2, 1, missing=[97, 98, 99]) for name in frame.columns[4:-1]}
    numbers = {"EDAD": number(18, 110), "DIAS_SINTOMAS": number(0, 90)}
    study = {
        "name": "covid-mexico",
        "outcome": {"column": "died_7d", "positive": [1], "negative": [0]},
        "features": {**numbers, "SEXO": _category(1, 2), **conditions},
        "models": models,
        "validation": {"repeats": 3, "compare": []},
    }
    return study, dict(list(frame.groupby("ENTIDAD_UM")))
