"""What a run has found so far, through which one method hands its findings to later ones."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from fedcohort_core.arrays import Array, Arrays
from fedcohort_core.protocol.plan import Plan, Release
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.study.encoding import Scaling

if TYPE_CHECKING:
    from fedcohort_core.saved.saved_model import SavedModel


@dataclass
class StageCost:
    """What a stage has taken so far.

    asked: its exchanges, by kind of request. trace: the parameters kept for a learning curve.
    """

    asked: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    trace: dict[int, Array] = field(default_factory=dict)

    @property
    def exchanges(self) -> int:
        return self.asked.total()

    def to_arrays(self) -> Arrays:
        """The form in which it is saved beside its stage's state."""
        asked = {f"asked {kind}": np.array(count) for kind, count in self.asked.items()}
        trace = {f"trace {round}": weights for round, weights in self.trace.items()}
        return {"seconds ": np.array(self.seconds), **asked, **trace}

    @classmethod
    def taken_from(cls, saved: Arrays) -> StageCost:
        """Removes its own arrays, which a space in the name sets apart from a state's."""
        cost = cls(seconds=float(saved.pop("seconds ")))
        for key in [key for key in saved if " " in key]:
            what, which = key.split()
            if what == "asked":
                cost.asked[which] = int(saved.pop(key))
            else:
                cost.trace[int(which)] = saved.pop(key)
        return cost


@dataclass
class History:
    """All that a method may start from. A site that trains alone has only `min_cell`.

    min_cell: the largest that any site demands. sites: their names, in order.
    costs: by the name of each stage that has been run.
    saved: the model to test, if the study trains none.
    pooled: in simulation, what training a model of that name on all rows together gave.
    model_scalings: the scaling without the terms that a model may not use, if it selects some.
    """

    min_cell: int
    sites: list[str] = field(default_factory=list)
    plan: Plan = field(default_factory=dict)
    costs: dict[str, StageCost] = field(default_factory=dict)
    saved: SavedModel | None = None
    pooled: Callable[[str], Any] | None = None
    model_scalings: dict[str, Scaling] = field(default_factory=dict)
    scaling: Scaling = field(init=False)
    _findings: dict[tuple[type, str], Any] = field(default_factory=dict)
    _parameters: dict[str, dict[int, Array]] = field(default_factory=dict)

    def put(self, finding: object, model: str = "") -> None:
        """Keep a finding under its class, for one model or for the whole study."""
        self._findings[type(finding), model] = finding

    def get[Finding](self, kind: type[Finding], model: str = "") -> Finding:
        """The latest finding of that class, which an earlier method must have left."""
        return cast(Finding, self._findings[kind, model])

    def find[Finding](self, kind: type[Finding], model: str = "") -> Finding | None:
        """The latest finding of that class, or None if no method has left one."""
        return self._findings.get((kind, model))

    def scaling_of(self, model: str) -> Scaling:
        """The means and spreads with which that model is fitted."""
        return self.model_scalings.get(model, self.scaling)

    def set_parameters(self, model: str, replicates: range, parameters: Array) -> None:
        """Keep a chunk of fitted replicates, [replicate, parameter], in place of any before."""
        self._parameters.setdefault(model, {})[replicates.start] = parameters

    def parameters(self, model: str, replicates: range | None = None) -> Array:
        """The fitted [replicate, parameter] of one chunk as it was kept, or of them all."""
        chunks = self._parameters[model]
        if replicates is None:
            return np.concatenate(list(chunks.values()))
        return chunks[replicates.start]

    @property
    def fitted_models(self) -> list[str]:
        """The names of the models that have parameters."""
        return list(self._parameters)

    def releases_of(self, stage: Stage) -> list[Release]:
        """The part of the plan that belongs to a stage."""
        return [release for release in self.plan.values() if release.stage == stage]

    def times_asked(self, release: Release) -> int:
        """How often a release has been asked for."""
        cost = self.costs.get(release.stage.name)
        return cost.asked[release.request.wire_name] if cost else 0

    def bytes_sent(self, releases: Iterable[Release]) -> int:
        """The bytes of numbers that each site has sent in those releases."""
        return sum(release.bytes * self.times_asked(release) for release in releases)
