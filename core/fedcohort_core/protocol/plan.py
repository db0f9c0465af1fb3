"""All that a study sends out of a site. The exit gate lets nothing else through."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fedcohort_core.arrays import Shapes
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.study.study import Study

if TYPE_CHECKING:
    from fedcohort_core.protocol.method import Method


@dataclass(frozen=True)
class Release:
    """A request that a method may make, in rounds 0 to `times` - 1.

    noise: in a private study, the standard deviation that the exit gate adds to each number.
    """

    method: Method[Any]
    request: type[Request]
    times: int
    shapes: Shapes
    noise: float = 0.0

    @property
    def stage(self) -> Stage:
        """The stage of its method."""
        return self.method.stage

    @cached_property
    def size(self) -> int:
        """How many numbers there are in one reply."""
        return sum(math.prod(shape) for shape in self.shapes.values())

    @property
    def bytes(self) -> int:
        """How many bytes those numbers take."""
        return self.size * self.request.words.dtype.itemsize


type Plan = dict[tuple[str, str], Release]


def plan(study: Study) -> Plan:
    """The releases of the study's methods in order, by the names of their stage and request."""
    releases: Plan = {}
    for method in study.methods():
        for request, times in method.releases().items():
            release = Release(method, request, times, method.reply_shape(request))
            noise = study.noise_of(release)
            releases[method.stage.name, request.wire_name] = replace(release, noise=noise)
    return releases
