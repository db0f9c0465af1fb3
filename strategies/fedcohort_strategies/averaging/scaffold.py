"""SCAFFOLD (Karimireddy et al., 2020): local steps follow g - c_k + c, which cancels their drift.

This is the paper's option I: c_k is the site's gradient at the last round's shared weights, and c
is their mean. A site can work c_k out again from those weights, so it has nothing to remember.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedcohort_core.arrays import Arrays
from fedcohort_core.site.site import Site
from fedcohort_strategies.averaging.averaging import Averages, Averaging
from fedcohort_strategies.averaging.requests import Update
from fedcohort_strategies.dense.steps import GradientCorrection, TrainingSet


class Scaffold(Averaging):
    """`Averaging` whose local steps are corrected by control variates.

    The state's memory, which the sites are sent, is [last weights or c, member, parameter].
    """

    keys = Averaging.keys - {"site_fraction"}
    averaged = "weights", "gradient"
    sends_memory = True

    def update(self, state: Averages, means: Arrays) -> Averages:
        memory = np.stack([state.weights, means["gradient"]]).astype(np.float32)
        return replace(state, weights=means["weights"], memory=memory)

    def local(self, request: Update, site: Site, members: Sequence[TrainingSet]) -> Arrays:
        learner = self.learner(site)
        correction = GradientCorrection()
        if request.memory.size:
            last_weights, mean_control = request.memory
            key = self.stage, request.round - 1
            site_control = site.cached(
                "control", key, lambda: learner.gradient(last_weights, members)
            )
            correction = GradientCorrection(push=mean_control - site_control)
        key = self.stage, request.round
        gradient = site.cached("control", key, lambda: learner.gradient(request.weights, members))
        return {"weights": self.trained(request, site, members, correction), "gradient": gradient}
