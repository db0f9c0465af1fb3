"""A biplot of a party's patients on their first two principal components (Gabriel, 1971).

It stays with the party.
"""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedcohort_core.arrays import Array
from fedcohort_core.results.drawing import GREY, as_svg, short
from fedcohort_strategies.designs.vertical.party import Party
from fedcohort_strategies.designs.vertical.training import components

_MOST_ARROWS = 12
_MOST_POINTS = 5_000


def of_party(party: Party) -> str | None:
    """Draw a party's common patients as SVG, or return None if there is nothing to draw."""
    study = party.study
    is_common = party.memory["common"]["key"] >= 0
    if party.name == study.partner and study.scans:
        first_model = next(iter(study.models.values()))
        features = party.memory[f"features {first_model.encoder}"]["values"]
        mean, _ = components.moments(features)
        centred = np.nan_to_num(features - mean)
        return _draw(centred, {"scans": np.ones(len(centred), bool)}, [])
    terms = party.terms[is_common]
    if party.name == study.partner:
        groups = {"patients": np.ones(len(terms), bool)}
    else:
        outcome = party.rows.outcome[is_common]
        groups = {name: outcome == index for index, name in enumerate(study.outcome.groups)}
    mean, factor = components.moments(terms)
    standardised = np.nan_to_num(terms - mean) * factor
    return _draw(standardised, groups, study.table_of(party.name).encoding.terms)


@as_svg
def _draw(inputs: Array, groups: dict[str, Array], names: list[str]) -> Figure | None:
    """Draw each group's rows as points, and the named features as arrows.

    inputs: [row, feature], centred. groups: [row] flags, by name.
    """
    if inputs.shape[1] < 2 or not inputs.any():
        return None
    variances, axes = components.principal(inputs, 2)
    scores = inputs @ axes
    first_share, second_share = variances / inputs.var(axis=0).sum()
    figure = Figure((6.4, 5.2))
    panel = figure.subplots()
    stride = len(scores) // _MOST_POINTS + 1
    is_shown = np.arange(len(scores)) % stride == 0
    points = []
    for in_group in groups.values():
        x, y = scores[in_group & is_shown].T
        points.append(panel.scatter(x, y, s=14, alpha=0.7))
    _draw_loadings(panel, axes, names, reach=np.abs(scores).max(axis=0).min())
    panel.set(
        xlabel=f"Component 1 ({first_share:.0%} of variance)",
        ylabel=f"Component 2 ({second_share:.0%} of variance)",
    )
    panel.legend(points, list(map(short, groups)), loc="lower left", bbox_to_anchor=(0, 1), ncols=4)
    return figure


def _draw_loadings(panel: Axes, loadings: Array, names: list[str], reach: float) -> None:
    """Draw the longest of the [feature, component] loadings as arrows that end within `reach`."""
    lengths = np.linalg.norm(loadings, axis=1)
    tips = loadings / lengths.max() * reach * 0.8
    longest_first = np.argsort(-lengths)
    for feature in longest_first[: min(len(names), _MOST_ARROWS)]:
        x, y = tips[feature]
        panel.annotate("", (x, y), (0, 0), arrowprops={"arrowstyle": "->", "color": GREY})
        box = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1}
        panel.text(x, y, short(names[feature]), ha="left" if x > 0 else "right", bbox=box)
