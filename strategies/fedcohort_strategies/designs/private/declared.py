"""Scaling that depends on no patient: from the study's ranges, levels and fills."""

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.study.dictionary import Number
from fedcohort_core.study.encoding import Scaling
from fedcohort_core.study.study import Study

_IMAGINED_ROWS = 2_000


def scaling(study: Study, classes: Array) -> Scaling:
    """classes: [replicate, class], the federation's noisy training patients.

    A term's centre and spread are those of imagined patients, spread evenly over each range and
    each category's levels. A feature's `fill` moves its centre.
    """
    draw, even = np.random.default_rng(0), (np.arange(_IMAGINED_ROWS) + 0.5) / _IMAGINED_ROWS
    spread_out, typical = [], []
    for feature in study.features.values():
        share = draw.permutation(even)
        if isinstance(feature, Number):
            spread_out.append(feature.range[0] + share * np.ptp(feature.range))
            fill = feature.fill
        else:
            spread_out.append(np.floor(share * len(feature.levels)))
            fill = None if feature.fill is None else feature.levels.index(feature.fill)
        typical.append(spread_out[-1] if fill is None else np.full(len(share), fill))
    encoding, none = study.encoding, np.empty(0)
    mean = encoding.encode(np.column_stack(typical), none).mean(axis=0)
    spread = encoding.encode(np.column_stack(spread_out), none).std(axis=0)
    spread = np.where(encoding.is_number, spread, 0.5)
    factor = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-14 * np.abs(mean))
    replicates = len(classes), 1
    mean, factor, none = (np.tile(line, replicates) for line in (mean, factor, none))
    return Scaling(mean, factor, none, classes)
