"""The design of a private study: every count and sum carries noise, within one budget."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from fedcohort_core.arrays import Array
from fedcohort_core.errors import InputError
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.method import Method
from fedcohort_core.protocol.plan import Release
from fedcohort_core.results.report import StudyReport
from fedcohort_core.results.results import Results, Totals
from fedcohort_core.saved.saved_model import SavedModel
from fedcohort_core.site.rows import Rows
from fedcohort_core.site.splits import FOLDS, TEST
from fedcohort_core.study.encoding import Scaling
from fedcohort_core.study.privacy import Privacy
from fedcohort_core.study.study import Arm, Study
from fedcohort_strategies.dense.settings import training_of
from fedcohort_strategies.designs.horizontal.design import HorizontalDesign
from fedcohort_strategies.designs.private import rules
from fedcohort_strategies.designs.private.census import PrivateCensus, PrivateTable
from fedcohort_strategies.designs.private.centring import Centring
from fedcohort_strategies.designs.private.evaluate import PrivateEvaluate
from fedcohort_strategies.designs.private.training.fedavg import DpSgd
from fedcohort_strategies.designs.private.training.private_fedavg import PrivateFedAvg
from fedcohort_strategies.designs.private.training.private_gd import PrivateDescent
from fedcohort_strategies.designs.private.training.trainer import PrivateTrainer
from fedcohort_strategies.models.logistic.model import Logistic
from fedcohort_strategies.models.mlp.model import Mlp
from fedcohort_strategies.outcomes.classes.outcome import Classes
from fedcohort_strategies.prepare import totals
from fedcohort_strategies.registry import MODELS

MOST_EPSILONS = 20
_TRAINERS: dict[str, type[PrivateTrainer]] = {
    "private_gd": PrivateDescent,
    "private_fedavg": PrivateFedAvg,
    "fedavg": DpSgd,
}


class PrivateDesign(HorizontalDesign):
    """A horizontal study with [privacy]. Only what has a private form is allowed in it."""

    outcome_kinds = {"classes": Classes}
    model_families = {"logistic": Logistic, "mlp": Mlp}

    def preparation(self) -> list[Method[Any]]:
        if self.report.table_one:
            return [PrivateCensus(self), PrivateTable(self), Centring(self)]
        return [PrivateCensus(self), Centring(self)]

    def fitting(self, model: str) -> Iterator[Method[Any]]:
        return _TRAINERS[training_of(self, model).strategy](self, model).in_chunks()

    def testing(self, model: str) -> Iterator[Method[Any]]:
        yield PrivateEvaluate(self, model, self.tested)

    def arms(self, model: str) -> list[Arm]:
        return ["federated"]

    @property
    def has_pooled_arm(self) -> bool:
        return False

    @property
    def tested(self) -> range:
        """The tested replicates: the saved model, or a simulation's what-if reruns of it."""
        is_rerun = self.simulated and not self.validation.split
        return range(self.validation.repeats if is_rerun else 1)

    def draw_roles(self, rows: Rows, secret: bytes, place: int = 0) -> Array:
        """Let each patient's own draw decide, as stratifying would let one patient move others."""
        # Imported here because `check` and `predict` have no use for SciPy.
        from fedcohort_core.site.randomness import patient_draws

        validation = self.validation
        is_test = rows.test[None]
        if not validation.split:
            draws = patient_draws(rows, secret, self.replicates, validation.seed)
            is_test = draws < validation.test_fraction
        return np.where(is_test, TEST, 1 + rows.patient % FOLDS).astype(np.uint8)

    def saved_model(self, name: str, parameters: Array, scaling: Scaling) -> SavedModel:
        """The model unrounded, since its means and spreads already carry noise."""
        return SavedModel.of(self, name, parameters, scaling)

    @property
    def noised(self) -> bool:
        return True

    @property
    def shares_noise(self) -> bool:
        return self._budget.noise == "shared"

    @property
    def _budget(self) -> Privacy:
        assert self.privacy
        return self.privacy

    def noise_of(self, release: Release) -> float:
        if not release.size or release.request.noised_in_steps:
            return 0.0
        # Imported here because Opacus takes three seconds.
        from fedcohort_strategies.designs.private import budget

        if (sensitivity := release.request.sensitivity(self)) is None:
            raise InputError(f"[privacy] cannot cover {release.request.sends}.")
        return sensitivity * budget.multiplier(self, release.stage.kind, release.times)

    def guarantees(self, min_cell: int) -> list[str]:
        condition = ", if every site adds its share of the noise" if self.shares_noise else ""
        return [
            f"All of it together is private for each patient, at epsilon {self._budget.epsilon:g} "
            f"and delta {self._budget.delta:g}{condition}."
        ]

    def complete(self, history: History, results: Results) -> None:
        super().complete(history, results)
        results.attrition = None
        results.omitted_terms = {}
        results.quantiles = {}
        results.notes.append(
            "Every count and result carries noise; one that the noise has swamped is withheld."
        )
        if self.simulated:
            results.notes.append(
                "A simulation is not private, since its noise follows from the seed."
            )
        if self.replicates > 1:
            results.notes.append(
                f"The {self.replicates} repeats are what-if reruns, each with the whole budget. A "
                "deployment makes one, and the intervals are those of one."
            )
        if self.shares_noise:
            results.notes.append(
                "The noise is shared: the guarantee holds only if every site adds its part "
                "honestly and keeps it secret."
            )

    def totals(self, results: Results) -> Totals:
        """The totals of results of format 1. Later ones have them from the census."""
        assert results.privacy
        trained = totals.training_patients(results) or None
        return Totals(rows=None, patients=results.privacy.patients, training_patients=trained)

    def report_on(self, results: Results) -> StudyReport:
        # Imported here because the plotting library takes half a second.
        from fedcohort_strategies.designs.private.report import NoisyClassesReport, PrivateReport

        return PrivateReport(self, results, NoisyClassesReport(self, results))

    @property
    def heavy_modules(self) -> list[str]:
        return [f"{__package__}.budget", f"{__package__}.training.learner"]

    @property
    def exposures(self) -> list[str]:
        return []

    def without_privacy(self) -> Study:
        table = self.model_dump(exclude_unset=True, exclude={"privacy"})
        for model in table["models"].values():
            model.pop("clip", None)
            if model["strategy"] == "private_gd":
                for key in ("strategy", "rounds", "learning_rate"):
                    model.pop(key, None)
            else:
                model["strategy"] = "fedavg"
        for feature in table["features"].values():
            feature.pop("fill", None)
        table["validation"] = table.get("validation", {}) | {"compare": []}
        return HorizontalDesign.from_table(table | {"report": {"table_one": False}}, self.name)

    def at_epsilons(self, epsilons: Sequence[float]) -> dict[float | None, Study]:
        if len(epsilons) > MOST_EPSILONS:
            raise InputError(f"Give up to {MOST_EPSILONS} epsilons.")
        table = self.model_dump(exclude_unset=True)
        variants: dict[float | None, Study] = {}
        for epsilon in sorted(epsilons):
            privacy = table["privacy"] | {"epsilon": epsilon}
            variants[epsilon] = self.from_table(table | {"privacy": privacy}, "--epsilons")
        return variants | {None: self.without_privacy()}

    @classmethod
    def from_canonical(cls, table: Mapping[str, Any], source: str) -> Self:
        """Read the study from its canonical form.

        That form omits a network's strategy if it is "fedavg", which here would mean another.
        """
        models = {
            name: {"strategy": "fedavg", **model} if model["type"] == "mlp" else model
            for name, model in dict(table["models"]).items()
        }
        return cls.from_table({**table, "models": models}, source)

    @model_validator(mode="before")
    @classmethod
    def _with_private_strategies(cls, table: Any) -> Any:
        if not (isinstance(table, Mapping) and isinstance(table.get("models"), Mapping)):
            return table
        for name, model in table["models"].items():
            family = model.get("type") if isinstance(model, Mapping) else None
            if family in list(MODELS.keys() - cls.model_families.keys()):
                raise ValueError(
                    f'[privacy] cannot cover "{name}": "{family}" has no private form.'
                )
        models = {
            name: rules.with_default_strategy(model) for name, model in table["models"].items()
        }
        return {**table, "models": models}

    def privacy_objections(self) -> Iterator[str]:
        if uncovered := list(rules.objections(self)):
            yield "[privacy] cannot cover " + "; nor ".join(uncovered) + "."
