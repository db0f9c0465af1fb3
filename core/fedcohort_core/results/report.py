"""What a design and an outcome must say of a run, for the page and the terminal to show."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from fedcohort_core.results.results import Results
from fedcohort_core.results.sections import Block, Section, Summary, Table
from fedcohort_core.study.study import Study


class StudyReport(ABC):
    """A design's account of one run, in the order of the page."""

    @abstractmethod
    def answer(self) -> list[str]:
        """The sentences that open the report.

        They are on the study's first model, so that the test rows don't choose the winner.
        """

    @abstractmethod
    def concerns(self) -> list[str]:
        """What a statistical reviewer will ask about."""

    @abstractmethod
    def sections(self) -> Iterator[Section]:
        """The body of the report, from the patients to what left each site."""

    @abstractmethod
    def methods(self) -> list[str]:
        """The paragraphs of a methods section, ready to paste."""

    @abstractmethod
    def checklist(self) -> Table:
        """The TRIPOD+AI checklist, with the answers that the run can give."""

    @abstractmethod
    def summary(self) -> Summary:
        """What the terminal shows when the run ends."""


class OutcomeReport(ABC):
    """An outcome's account of how well the models predicted it. A design sets it in its report."""

    def __init__(self, study: Study, results: Results) -> None:
        self.study = study
        self.results = results

    @abstractmethod
    def headline(self, name: str) -> str:
        """The end of the first sentence of the answer, after 'the model "NAME"'."""

    @abstractmethod
    def joining(self, name: str) -> str:
        """A sentence on whether the shared model beats each site's own."""

    @abstractmethod
    def calibration(self, name: str) -> str:
        """A sentence on whether a model that was trained elsewhere is calibrated here."""

    @abstractmethod
    def elsewhere(self, name: str) -> str:
        """A sentence on what to expect of the model at a new site."""

    @abstractmethod
    def warnings(self, name: str) -> Iterator[str]:
        """The signs that a model's results are too good to be true."""

    @abstractmethod
    def concerns(self, name: str) -> Iterator[str]:
        """What else a reviewer would ask about a model's performance."""

    @abstractmethod
    def patient_figures(self) -> list[Block]:
        """What to show of the outcome at each site, after a cohort's attrition."""

    @abstractmethod
    def comparison(self) -> list[Block]:
        """The content of the section that compares all models and arms."""

    @abstractmethod
    def sections(self, name: str) -> Iterator[Section]:
        """The sections on one model's performance."""

    @abstractmethod
    def definition(self) -> str:
        """The sentence of the methods section that says what the outcome was."""

    @abstractmethod
    def measures(self) -> str:
        """The sentences of the methods section that say how performance was measured."""

    @abstractmethod
    def model_output(self) -> str:
        """The answer to TRIPOD+AI's item 15: what a model puts out."""

    @abstractmethod
    def summary(self) -> Summary:
        """The terminal's table of the models and arms, with the line that explains it."""
