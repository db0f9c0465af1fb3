"""The study file."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, PrivateAttr, model_validator

from fedcohort_core.cohort import expansion
from fedcohort_core.cohort.definition import Cohort
from fedcohort_core.errors import InputError
from fedcohort_core.settings import Settings
from fedcohort_core.site.rows import Rows
from fedcohort_core.study.dictionary import Feature, Outcome, Preprocessing, Value
from fedcohort_core.study.encoding import Encoding
from fedcohort_core.study.validation import Report, Subgroup, Validation, subgroups_of
from fedcohort_strategies.dense.network import Network
from fedcohort_strategies.dense.settings import Model
from fedcohort_strategies.designs.private import rules
from fedcohort_strategies.designs.private.rules import Privacy

MAX_TERMS = 5_000
MAX_SUBGROUPS = 100
MAX_PARAMETERS = 2**26

type Arm = Literal["federated", "local", "pooled", "personalised", "left_out"]


class Study(Settings):
    name: str = Field(min_length=1, max_length=200, description="The report's title.")
    id: str | None = Field(
        None, description="The column of identifiers. A patient's rows never straddle a split."
    )
    missing: list[Value] = Field(
        [], description='Cells that mean "missing", besides the empty one.'
    )
    outcome: Outcome = Field(description="What to predict.")
    features: dict[str, Feature] = Field(
        min_length=1, description="The dictionary from which every site encodes."
    )
    models: dict[str, Annotated[Model, Field(discriminator="type")]] = Field(
        min_length=1,
        max_length=100,
        description="By name. The report's opening answer is about the first.",
    )
    preprocessing: Preprocessing = Field(
        Preprocessing(), description="Fitted on each split's training rows."
    )
    validation: Validation = Field(Validation(), description="How the models are tested.")
    report: Report = Field(Report(), description="What the report asks for.")
    privacy: Privacy | None = Field(None, description="Differential privacy for each patient.")
    cohort: Cohort | None = Field(None, description="How raw records become one row a patient.")
    _sites: int = PrivateAttr(0)
    _simulated: bool = PrivateAttr(False)

    def with_site_count(self, sites: int, *, simulated: bool | None = None) -> Self:
        """The study as run by that many sites, each of which may be left out in a replicate."""
        study = self.model_copy()
        study._sites = sites
        study._simulated = self._simulated if simulated is None else simulated
        return study

    def without_privacy(self) -> Study:
        """The nearest study with no noise, to compare with."""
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
        return Study.from_table(table | {"report": {"table_one": False}}, self.name)

    @property
    def sites(self) -> int:
        """How many there are in the run; 0 for a site that trains alone."""
        return self._sites

    @property
    def simulated(self) -> bool:
        return self._simulated

    @property
    def external(self) -> bool:
        """Whether it validates a saved model on every row, and trains nothing."""
        return any(getattr(model, "saved", None) for model in self.models.values())

    @property
    def drops_rows(self) -> bool:
        return "drop" in (self.preprocessing.incomplete_rows, self.outcome.unknown)

    @property
    def noised(self) -> bool:
        """Whether the exit gate adds noise to every answer."""
        return self.privacy is not None

    @property
    def shares_noise(self) -> bool:
        return self.privacy is not None and self.privacy.noise == "shared"

    @cached_property
    def encoding(self) -> Encoding:
        return Encoding(self.features, self.preprocessing)

    @cached_property
    def canonical(self) -> str:
        """The study's meaning as JSON, without the file's comments, layout or restated defaults."""
        return self.model_dump_json(exclude_defaults=True)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.canonical.encode()).hexdigest()

    @property
    def replicates(self) -> int:
        """Replicate 0 is the saved model. The repeats follow it, and then the left-out sites."""
        return self.left_out.stop

    @property
    def tested(self) -> range:
        """The repeats; or replicate 0, which other kinds of study test directly."""
        if self.external:
            return range(1)
        if self.privacy and not self.validation.split:
            return range(self.validation.repeats if self._simulated else 1)
        return range(1) if self.validation.split else range(1, 1 + self.validation.repeats)

    @property
    def left_out(self) -> range:
        """The replicate that leaves out each site, in the order of the sites' names."""
        start = self.tested.stop
        return range(start, start + self._sites * self.validation.leave_one_site_out)

    @cached_property
    def subgroups(self) -> list[Subgroup]:
        return subgroups_of(self.validation, self.features)

    @property
    def columns(self) -> list[str]:
        split = self.validation.split
        optional = [self.id, split.column if split else None]
        return [*self.features, self.outcome.column, *filter(None, optional)]

    def require_extra(self) -> None:
        """Raises InputError if the study needs a package that isn't installed."""

    @property
    def heavy_modules(self) -> list[str]:
        """Those that take seconds to import, and that a site will need for this study."""
        if self.privacy:
            return [
                "fedcohort_strategies.designs.private.budget",
                "fedcohort_strategies.designs.private.training.learner",
            ]
        models = self.models.values()
        steps = any(m.strategy != "newton" or m.personalise == "fine_tune" for m in models)
        return ["fedcohort_strategies.dense.learner"] * (steps and not self.external)

    @property
    def exposures(self) -> list[str]:
        """The ways in which this study shows the coordinator one site's own model or sums."""
        found = ["leave_one_site_out"] * self.validation.leave_one_site_out
        for name, model in self.models.items():
            found += [f'FedMA in "{name}"'] * (model.strategy == "fedma")
            if model.search == "site":
                found.append(f'the vote on features in "{name}"')
            found += [f'sampling sites in "{name}"'] * (model.site_fraction < 1)
        return found

    @property
    def logistic_network(self) -> Network:
        return Network((len(self.encoding.terms), self.outcome.outputs))

    def network(self, model: str) -> Network:
        return Network((len(self.encoding.terms), *self.models[model].widths, self.outcome.outputs))

    @model_validator(mode="before")
    @classmethod
    def _private_strategies(cls, table: Any) -> Any:
        if (
            isinstance(table, Mapping)
            and "privacy" in table
            and isinstance(table.get("models"), Mapping)
        ):
            models = {name: rules.with_default_strategy(m) for name, m in table["models"].items()}
            return {**table, "models": models}
        return table

    @classmethod
    def from_table(cls, table: Mapping[str, Any], source: str) -> Self:
        """A [cohort] supplies whichever of id, outcome and features the study leaves out."""
        if cls is Study and "parties" in table:
            from fedcohort_strategies.designs.vertical.study import VerticalStudy

            return VerticalStudy.from_table(table, source)  # type: ignore[return-value]
        if isinstance(table.get("cohort"), Mapping):
            try:
                spelt_out = expansion.with_preset(table["cohort"])
            except ValueError as error:
                raise InputError(f"{source}, cohort: {error}") from None
            cohort = Cohort.from_table(spelt_out, f"{source}, [cohort]")
            table = {**expansion.dictionary(cohort), **table, "cohort": spelt_out}
        return super().from_table(table, source)

    @classmethod
    def from_canonical(cls, table: Mapping[str, Any], source: str) -> Self:
        """The study whose `canonical` form is this table.

        That form omits a network's strategy when it is "fedavg", whereas a private study file
        that omits it means another.
        """
        models = {
            name: {"strategy": "fedavg", **model} if model["type"] == "mlp" else model
            for name, model in dict(table["models"]).items()
        }
        return cls.from_table({**table, "models": models} if "privacy" in table else table, source)

    def has_enough_cases(self, rows: Rows) -> bool:
        return not self.cohort or int(np.count_nonzero(rows.outcome)) >= self.cohort.min_cases

    @model_validator(mode="after")
    def _private_or_not(self) -> Self:
        if self.privacy:
            if found := list(rules.objections(self)):
                raise ValueError("[privacy] cannot cover " + "; nor ".join(found) + ".")
        elif any(feature.fill is not None for feature in self.features.values()) or any(
            model.clip or model.strategy in rules.PRIVATE_ONLY for model in self.models.values()
        ):
            raise ValueError("fill, clip and the private strategies need a [privacy] table.")
        return self

    def _check_names(self) -> None:
        uses = Counter(column.strip().casefold() for column in self.columns)
        for column in self.columns:
            if uses[column.strip().casefold()] > 1:
                raise ValueError(
                    f'the column "{column}" is used twice among features, outcome, id and split.'
                )
        if len(terms := self.encoding.terms) > MAX_TERMS:
            raise ValueError(f"the features make {len(terms)} terms; 1 to {MAX_TERMS} are allowed.")
        term, times = Counter(["(intercept)", *terms]).most_common(1)[0]
        if times > 1:
            raise ValueError(f'two terms would both be called "{term}". Rename a feature.')
        folders = Counter(name.casefold() for name in self.models)
        for name in self.models:
            if not re.fullmatch(r"\w[\w-]{0,63}", name) or folders[name.casefold()] > 1:
                raise ValueError(
                    f'the model name "{name}" becomes a folder, so it must be distinct and '
                    "made of up to 64 letters, digits, _ and -."
                )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._check_names()
        if not self.encoding.terms:
            raise ValueError(f"the features make 0 terms; 1 to {MAX_TERMS} are allowed.")
        if len(self.subgroups) > MAX_SUBGROUPS:
            raise ValueError(
                f"there are {len(self.subgroups)} subgroups; the limit is {MAX_SUBGROUPS}."
            )
        if self.external and (
            self.privacy
            or len(self.models) > 1
            or self.validation.model_fields_set - {"subgroups", "threshold"}
            or any(m.model_fields_set - {"type", "hidden", "saved"} for m in self.models.values())
        ):
            raise ValueError(
                "a study of a saved model has that one model, with no settings for training, "
                "splitting or privacy. `fedcohort validate` writes one."
            )
        for name in self.models:
            weights = self.models[name].class_weights
            if weights and self.models[name].balance != "weights":
                raise ValueError(f'class_weights of "{name}" needs balance = "weights".')
            if weights is not None and len(weights) != len(self.outcome.groups):
                raise ValueError(f'class_weights of "{name}" needs one for each class, in order.')
            exact = self.models[name].strategy == "newton" or self.models[name].screens
            if exact and self.logistic_network.size > MAX_TERMS + 1:
                raise ValueError(f'"{name}" has more than {MAX_TERMS} terms times classes.')
            if (size := self.network(name).size) > MAX_PARAMETERS:
                raise ValueError(
                    f'the model "{name}" has {size:,} parameters; the limit is {MAX_PARAMETERS:,}.'
                )
        return self
