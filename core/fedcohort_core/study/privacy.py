"""The [privacy] table of a study."""

from typing import Literal

from pydantic import Field

from fedcohort_core.settings import Settings


class Privacy(Settings):
    """The budget of differential privacy that a whole study may spend at each site."""

    epsilon: float = Field(ge=0.01, le=100, description="For all that leaves each site.")
    delta: float = Field(1e-5, ge=1e-10, le=0.01, description="The chance that the bound fails.")
    noise: Literal["own", "shared"] = Field(
        "own", description="Each site's own, or its part of one curator's."
    )
