"""Every question that a coordinator can put to a site, and the shape of its answer."""

from functools import cache
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from fedcohort_core.arrays import Array, Shapes
from fedcohort_core.protocol.secure_sum import WIDE, FixedPointFormat
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.study.study import Study


class Request(BaseModel):
    """One exchange. Fields are small settings or arrays; a site takes all else from its study.

    release: "sum" replies are masked, so only their total can be read. "each" replies are in the
        clear, after the site's disclosure rules. "relay" replies are sealed for the other party.
    wire_name: what messages, audit logs and results call it. It is the class's name unless given.
    sends: what the reply holds, in a data steward's words.
    counts: the arrays of a clear reply that are parts of a breakdown, and so are rounded.
    times: how often a stage may ask it, unless the plan takes that from the study.
    noised_in_steps: in a private study, whether the learner adds the noise, not the exit gate.
    words: the form of a masked reply.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True, extra="forbid", frozen=True)

    release: ClassVar[Literal["sum", "each", "relay"]] = "sum"
    wire_name: ClassVar[str]
    sends: ClassVar[str]
    counts: ClassVar[tuple[str, ...]] = ()
    times: ClassVar[int] = 1
    noised_in_steps: ClassVar[bool] = False
    words: ClassVar[FixedPointFormat] = WIDE

    stage: str
    round: int = Field(0, ge=0)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.wire_name = cls.__dict__.get("wire_name", cls.__name__)

    @classmethod
    def reply_shape(cls, study: Study, stage: Stage) -> Shapes:
        """The arrays of a site's answer, unless its method's own `reply_shape` gives them."""
        raise NotImplementedError

    @classmethod
    def sensitivity(cls, study: Study) -> float | None:
        """How far one patient can move the reply; None if it has no private form."""
        return None

    @property
    def exchange(self) -> tuple[str, str, int]:
        """What tells it from every other request of a run."""
        return self.stage, self.wire_name, self.round

    def share(self, place: int) -> float:
        """What the site in that place multiplies its reply by, once the noise is in it."""
        return 1.0

    @classmethod
    @cache
    def array_fields(cls) -> frozenset[str]:
        """The names of the fields that travel as arrays, and not as JSON."""
        return frozenset(
            name
            for name, field in cls.model_fields.items()
            if field.annotation in (np.ndarray, Array)
        )
