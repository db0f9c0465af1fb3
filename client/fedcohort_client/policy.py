"""A site's own rules, which hold whatever the study or the coordinator says."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from fedcohort_core.protocol.identity import read_code
from fedcohort_core.protocol.refusals import Refusal, RefusedError
from fedcohort_core.settings import Settings
from fedcohort_core.site.site import MIN_CELL
from fedcohort_core.study.study import Study
from fedcohort_strategies.designs.vertical.study import MAX_LABEL_EPSILON, VerticalStudy

FILE = "policy.toml"
MIN_OTHER_SITES = 2
TEMPLATE = f"""\
# This site's rules. They hold whatever a study or its coordinator asks.

# Nothing that rests on fewer patients leaves in the clear. It can be raised, but not lowered.
min_cell = {MIN_CELL}

# The fewest other sites among whose numbers this site's must be hidden. Only sites with at least
# min_cell training patients count. A vertical study, which has two parties, is exempt.
# With only one, that site could work out this site's part of every sum.
min_other_sites = {MIN_OTHER_SITES}

# Whether to take the other sites of this site's first run on trust. If not, the client prints their
# code and stops, until you have compared it with the other stewards and give it with --roster.
trust_first_roster = true

# The code of the only set of sites to work with.
# roster = "00000-00000-00000-00000-00000-00000"

# Whether to take part in methods that show the coordinator this site's own model or sums.
allow_own_model = false

# Whether to refuse a study that has no [privacy] table. Either cap below does so too.
require_privacy = false

# The most privacy that all studies together may ever spend.
# lifetime_epsilon = 10.0
# lifetime_delta = 1e-4

# Whether to accept noise that is enough only if every other site adds its part honestly.
allow_shared_noise = false

# In a vertical study, whether the other party may train its encoder on gradients that give away
# this site's outcomes.
allow_label_gradients = false
"""


class Policy(Settings):
    """The rules in a site's policy.toml."""

    min_cell: int = Field(
        MIN_CELL,
        ge=MIN_CELL,
        description="Fewest patients behind a clear value. The sites' largest governs totals.",
    )
    min_other_sites: int = Field(
        MIN_OTHER_SITES,
        ge=0,
        description="The fewest other sites, each with min_cell training patients, to hide among.",
    )
    trust_first_roster: bool = Field(
        True, description="Take the other sites of the first run on trust, with no code."
    )
    roster: Annotated[str, AfterValidator(read_code)] | None = Field(
        None, description="The code of the only set of sites to work with."
    )
    allow_own_model: bool = Field(
        False, description="Join methods that show the coordinator this site's own model or sums."
    )
    require_privacy: bool = Field(
        False, description="Refuse a study without differential privacy. Either cap does so too."
    )
    lifetime_epsilon: float | None = Field(
        None, ge=0, description="The most that all studies together may spend."
    )
    lifetime_delta: float | None = Field(None, ge=0, description="Likewise.")
    allow_shared_noise: bool = Field(
        False, description="Accept noise that relies on the other sites' honesty."
    )
    allow_label_gradients: bool = Field(
        False,
        description="In a vertical study, send gradients that give this site's outcomes away.",
    )

    def require(self, study: Study, site: str, spent: tuple[float, float] | None = None) -> None:
        """Raise RefusedError if the study breaks a rule.

        spent: the epsilon and delta that the site has spent before it.
        """
        if objection := self._objection(study, site, spent or (0, 0)):
            raise RefusedError(Refusal.POLICY, f"This site's {FILE} refuses the study: {objection}")

    def _objection(self, study: Study, site: str, spent: tuple[float, float]) -> str | None:
        """Say which rule the study breaks first, if it breaks any."""
        caps = self.lifetime_epsilon, self.lifetime_delta
        if study.exposures and not self.allow_own_model:
            return (
                f"it shows the coordinator this site's own model or sums, by {study.exposures[0]}. "
                "To allow that, set allow_own_model = true."
            )
        needs_privacy = self.require_privacy or caps != (None, None)
        if isinstance(study, VerticalStudy):
            gives_outcomes_away = study.shows_labels and study.party(site) == study.holder
            if gives_outcomes_away and not self.allow_label_gradients:
                return (
                    f"train_encoder would let {study.partner} work out the outcomes. Give the "
                    f"study an epsilon of at most {MAX_LABEL_EPSILON}, or set "
                    "allow_label_gradients = true."
                )
            return "it is vertical, so no privacy covers its features." if needs_privacy else None
        if not study.privacy:
            return "it has no [privacy] table, which this site demands." if needs_privacy else None
        if study.shares_noise and not self.allow_shared_noise:
            return "its noise is shared with other sites, and allow_shared_noise is false."
        costs = study.privacy.epsilon, study.privacy.delta
        for name, cap, already_spent, cost in zip(
            ("epsilon", "delta"), caps, spent, costs, strict=True
        ):
            if cap is not None and already_spent + cost > cap * (1 + 1e-12):
                return (
                    f"{cost:g} on top of {already_spent:g} spent passes lifetime_{name} = {cap:g}."
                )
        return None


def read_policy(kit: Path) -> Policy:
    """Read a kit's policy, which is the default one if the kit has no such file."""
    return Policy.read(kit / FILE) if (kit / FILE).exists() else Policy()
