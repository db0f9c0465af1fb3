"""A party's patients on their first two principal components. It stays with the party."""

import numpy as np
from matplotlib.figure import Figure

from fedcohort_core.arrays import Array
from fedcohort_core.results.drawing import GREY, as_svg, short
from fedcohort_strategies.designs.vertical.party import Party
from fedcohort_strategies.designs.vertical.training import components

_ARROWS, _POINTS = 12, 5_000


def of_party(party: Party) -> str | None:
    study, common = party.study, party.memory["common"]["key"] >= 0
    if party.name == study.partner and study.scans:
        encoder = next(iter(study.models.values())).encoder
        features = party.memory[f"features {encoder}"]["values"]
        inputs = np.nan_to_num(features - components.moments(features)[0])
        return _draw(inputs, {"scans": np.ones(len(inputs), bool)}, [])
    terms, outcome = party.terms[common], party.rows.outcome[common]
    mean, factor = components.moments(terms)
    groups = {name: outcome == at for at, name in enumerate(study.outcome.groups)}
    if party.name == study.partner:
        groups = {"patients": np.ones(len(terms), bool)}
    names = study.table_of(party.name).encoding.terms
    return _draw(np.nan_to_num(terms - mean) * factor, groups, names)


@as_svg
def _draw(inputs: Array, groups: dict[str, Array], names: list[str]) -> Figure | None:
    """inputs: [row, feature], centred. names: of the features, to draw their loadings."""
    if inputs.shape[1] < 2 or not inputs.any():
        return None
    variances, axes = components.principal(inputs, 2)
    scores, shares = inputs @ axes, variances / inputs.var(axis=0).sum()
    figure = Figure((6.4, 5.2))
    panel = figure.subplots()
    thinned = np.arange(len(scores)) % (len(scores) // _POINTS + 1) == 0
    shown = (scores[own & thinned] for own in groups.values())
    points = [panel.scatter(own[:, 0], own[:, 1], s=14, alpha=0.7) for own in shown]
    lengths = np.linalg.norm(axes, axis=1)
    tips = axes / lengths.max() * np.abs(scores).max(axis=0).min() * 0.8
    for at in np.argsort(-lengths)[: min(len(names), _ARROWS)]:
        x, y = tips[at]
        panel.annotate("", (x, y), (0, 0), arrowprops={"arrowstyle": "->", "color": GREY})
        box = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1}
        panel.text(x, y, short(names[at]), ha="left" if x > 0 else "right", bbox=box)
    labels = (f"Component {at + 1} ({share:.0%} of variance)" for at, share in enumerate(shares))
    panel.set(xlabel=next(labels), ylabel=next(labels))
    panel.legend(points, list(map(short, groups)), loc="lower left", bbox_to_anchor=(0, 1), ncols=4)
    return figure
