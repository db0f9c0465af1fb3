"""Scaling that depends on no patient: from the study's ranges, levels and fills."""

import numpy as np

from fedcohort_core.arrays import Array
from fedcohort_core.study.dictionary import Number
from fedcohort_core.study.encoding import Scaling
from fedcohort_core.study.study import Study

_IMAGINED_ROWS = 2_000


def scaling(study: Study, classes: Array) -> Scaling:
    """The scaling that the study declares, for every replicate.

    A term's centre and spread are those of imagined patients, spread evenly over each range and
    each category's levels. A feature's `fill` moves its centre.

    classes: [replicate, class], the federation's noisy training patients.
    """
    draw = np.random.default_rng(0)
    even_shares = (np.arange(_IMAGINED_ROWS) + 0.5) / _IMAGINED_ROWS
    spread_columns = []
    typical_columns = []
    for feature in study.features.values():
        share = draw.permutation(even_shares)
        if isinstance(feature, Number):
            spread_columns.append(feature.range[0] + share * np.ptp(feature.range))
            fill = feature.fill
        else:
            spread_columns.append(np.floor(share * len(feature.levels)))
            fill = None if feature.fill is None else feature.levels.index(feature.fill)
        typical_columns.append(spread_columns[-1] if fill is None else np.full(len(share), fill))
    encoding = study.encoding
    no_quantiles = np.empty(0)
    mean = encoding.encode(np.column_stack(typical_columns), no_quantiles).mean(axis=0)
    spread = encoding.encode(np.column_stack(spread_columns), no_quantiles).std(axis=0)
    spread = np.where(encoding.is_number, spread, 0.5)
    varies: Array = spread > 1e-14 * np.abs(mean)
    factor = np.divide(1, spread, out=np.zeros_like(spread), where=varies)
    each_replicate = len(classes), 1
    return Scaling(
        mean=np.tile(mean, each_replicate),
        factor=np.tile(factor, each_replicate),
        quantiles=np.tile(no_quantiles, each_replicate),
        classes=classes,
    )
