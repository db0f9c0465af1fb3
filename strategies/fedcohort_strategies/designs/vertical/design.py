"""The design of a vertical study: one conversation between the parties, and then its results."""

from typing import Any

from fedcohort_core.arrays import Array
from fedcohort_core.errors import InputError
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method
from fedcohort_core.results.report import StudyReport
from fedcohort_core.results.results import PrivacyResults, Results, Spent
from fedcohort_core.saved.saved_model import SavedModel
from fedcohort_core.site.rows import Rows
from fedcohort_core.study.encoding import Scaling
from fedcohort_strategies.designs.vertical.methods import (
    Correspond,
    CountOverlap,
    JointEvaluation,
    Traffic,
)
from fedcohort_strategies.designs.vertical.study import VerticalStudy

_LARGEST_LETTER = 2**28


class VerticalDesign(VerticalStudy):
    """The parties train by sealed letters, which the coordinator only relays."""

    def methods(self) -> list[Method[Any]]:
        tested = [] if self.predicts else [JointEvaluation(self, name) for name in self.models]
        return [Correspond(self), CountOverlap(self), *tested]

    def complete(self, history: History, results: Results) -> None:
        results.holder = self.holder
        results.omitted_terms = {}
        results.releases = [*history.get(Traffic).letters(self), *results.releases]
        if self.shows_labels:
            results.notes.append(
                f"The encoder was trained, so {self.partner} could work out the outcomes."
            )
        if self.privacy and not self.predicts:
            spent = Spent(epsilon=self.privacy.epsilon, delta=0)
            results.privacy = PrivacyResults(sites={self.holder: spent})
            results.notes.append(
                f"Only the outcomes are private, by randomised response at epsilon "
                f"{self.privacy.epsilon:g}. These results are measured on the randomised ones, "
                f"which understates the model; {self.holder} has the true ones."
            )

    def report_on(self, results: Results) -> StudyReport:
        # Imported here because the plotting library takes half a second.
        from fedcohort_strategies.designs.vertical.report import VerticalReport

        return VerticalReport(self, results)

    def draw_roles(self, rows: Rows, secret: bytes, place: int = 0) -> Array:
        raise TypeError("The parties of a vertical study draw their roles together.")

    def saved_model(self, name: str, parameters: Array, scaling: Scaling) -> SavedModel:
        raise TypeError("Each party of a vertical study keeps its own share of a model.")

    @property
    def heavy_modules(self) -> list[str]:
        self.require_extra()
        modules = [f"{__package__}.assessment"]
        if self.scans:
            modules.append(f"{__package__}.training.encoder")
        return modules

    @property
    def largest_letter(self) -> int:
        return _LARGEST_LETTER

    def roster(self, available: list[str]) -> list[str]:
        spelt = {site.casefold(): site for site in available}
        return [spelt.get(party.casefold(), party) for party in self.parties]

    def require_site(self, site: str) -> None:
        self.require_extra()
        self.party(site)

    def require_supernodes(self) -> None:
        raise InputError(
            "A vertical study needs fedcohort server and client: its parties keep keys in "
            "memory, and a SuperNode starts a new process for each message."
        )
