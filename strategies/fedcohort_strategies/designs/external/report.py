"""The report of an external validation."""

from collections.abc import Iterator

from fedcohort_core.results.sections import Block, NamedTable
from fedcohort_core.results.wording import plural
from fedcohort_strategies.designs import reporting
from fedcohort_strategies.designs.horizontal import patients
from fedcohort_strategies.designs.horizontal.report import HorizontalReport


class ExternalReport(HorizontalReport):
    """The horizontal report without all that tells of training."""

    achievement = "validated the model"

    def answer(self) -> list[str]:
        return [
            self.opening(f"Tested on {self.size()}"),
            self.performance.calibration(self.first_model),
            self.performance.elsewhere(self.first_model),
        ]

    def data_concerns(self) -> Iterator[str]:
        yield "Check that no site or patient here helped to train the model: this run cannot tell."

    def fitting_concerns(self, name: str) -> Iterator[str]:
        return iter(())

    def flow(self) -> list[Block]:
        return [NamedTable("flow", patients.rows_by_site(self.results))]

    def preparation(self) -> str:
        return ""

    def missing_data(self) -> str:
        """Every row is a test row, so none has neighbours to be imputed from."""
        return reporting.missing_data(self.study)

    def fitting(self, name: str) -> str:
        model = self.results.models[name]
        return (
            f" on {plural(len(self.study.features), 'predictor')}, trained beforehand in the "
            f'study "{model.trained_in}" by the {model.strategy} strategy.'
        )

    def balancing(self) -> str:
        return ""

    def validation(self) -> str:
        return (
            "The model and its preprocessing were applied unchanged, and every row was a test row."
        )

    def checklist_answers(self) -> dict[str, str]:
        answers = {"4": "External validation.", "16": "", "21": "See Patients."}
        return super().checklist_answers() | answers
