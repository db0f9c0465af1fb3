"""The study file of a vertical study."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib.util import find_spec
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedcohort_core.errors import InputError
from fedcohort_core.settings import Settings
from fedcohort_core.study.dictionary import Feature, Preprocessing
from fedcohort_core.study.study import Study
from fedcohort_strategies.designs.horizontal.design import HorizontalDesign
from fedcohort_strategies.designs.vertical import weights
from fedcohort_strategies.outcomes.classes.outcome import Classes

# Two members for each replicate, times the widest layer, must fit the slots of a ciphertext.
MAX_REPEATS = 100
MAX_WIDTH = 20

# The most epochs of a model that doesn't set `epochs`.
MOST_USUAL_EPOCHS = 40
# Beyond it, randomised response changes hardly any outcome.
MAX_LABEL_EPSILON = 10
_EXTRA = "nibabel", "rbcl", "tenseal", "timm"


class Scan(Settings):
    """A column of NIfTI paths, relative to its table."""

    type: Literal["scan"]
    slices: list[Annotated[float, Field(ge=0, le=1)]] = Field(
        [0.55, 0.62, 0.69],
        min_length=3,
        max_length=3,
        description="Three axial slices by height, from 0 (lowest) to 1. They become channels.",
    )
    size: int = Field(224, ge=32, le=512, description="Pixels on each side of a slice.")
    orientation: str | None = Field(
        None,
        pattern="^[LRAPIS]{3}$",
        description='Where the voxel axes point, such as "RAS", in files whose header lacks it.',
    )
    files: str | None = Field(
        None,
        max_length=200,
        description='Lets a folder stand for the table, by a pattern such as "{subject}/*.nii".',
    )


class Vertical(Settings):
    """The network of Mandal (2024), across an encrypted layer."""

    type: Literal["vertical"]
    encoder: Literal["resnet18", "untrained"] = Field(
        "resnet18", description='For scans: ImageNet\'s ResNet-18, or one with "untrained" weights.'
    )
    train_encoder: bool = Field(
        False, description="Train end to end, which shows the partner the labels' gradients."
    )
    components: int = Field(
        16, ge=1, le=64, description="Principal components kept of the partner's scans or table."
    )
    hidden: list[Annotated[int, Field(ge=1, le=1_000)]] = Field(
        [20, 10], max_length=10, description="The layers on the label holder's table."
    )
    width: int = Field(10, ge=1, le=MAX_WIDTH, description="Of the interactive layer.")
    epochs: int | None = Field(
        None, ge=1, le=1_000, description="All are run, and validation rows choose the one to keep."
    )
    batch_size: int = Field(32, ge=1, le=256, description="Patients, or visits, in a step.")
    learning_rate: float = Field(0.2, gt=0, le=10, description="Of gradient descent.")
    encoder_learning_rate: float = Field(
        0.5, gt=0, le=10, description="The encoder's step, measured at its components."
    )
    l2: float = Field(4, ge=0, description="The ridge penalty, set against the sum of log-losses.")


class VerticalStudy(Study):
    """A study with [parties]. The party with the outcome is the holder; the other, the partner."""

    outcome_kinds = {"classes": Classes}
    model_families = {"vertical": Vertical}

    id: str = Field(min_length=1, description="The column by which the parties find a patient.")
    visit: str | None = Field(None, description="A column that must match too, at both parties.")
    features: dict[str, Feature] = Field({}, description="The columns of both parties.")
    scans: dict[str, Scan] = Field({}, max_length=1, description='Features of type "scan".')
    parties: dict[str, list[str]] = Field(
        min_length=2, max_length=2, description="The outcome and features that each party holds."
    )
    models: dict[str, Vertical] = Field(  # type: ignore[assignment]
        min_length=1, max_length=10, description="Each model, under its name."
    )
    predicts: str | None = Field(None, description="Set by --predict: the saved model to apply.")

    @cached_property
    def holder(self) -> str:
        """The name of the party that holds the outcome."""
        return next(
            name for name, columns in self.parties.items() if self.outcome.column in columns
        )

    @cached_property
    def partner(self) -> str:
        """The name of the party that does not hold the outcome."""
        return next(name for name in self.parties if name != self.holder)

    @property
    def columns(self) -> list[str]:
        return [*super().columns, *self.scans, *filter(None, [self.visit])]

    def require_extra(self) -> None:
        absent = [name for name in _EXTRA if not find_spec(name)]
        if "tenseal" in absent and sys.version_info >= (3, 15):
            raise InputError(
                "A vertical study needs TenSEAL, which has no build for this Python, so install "
                "fedcohort under Python 3.14 with its extra, as in: pip install '.[vertical]'"
            )
        if absent:
            raise InputError(
                f"A vertical study needs {', '.join(absent)}. Install fedcohort with its extra, "
                "as in: pip install '.[vertical]'"
            )

    def require_weights(self, site: str) -> None:
        pretrained = any(model.encoder != "untrained" for model in self.models.values())
        if self.scans and pretrained and self.party(site) == self.partner and not self.predicts:
            weights.path()

    @property
    def trains_encoder(self) -> bool:
        """Whether some model trains its scans' encoder end to end."""
        return any(model.train_encoder for model in self.models.values())

    @property
    def shows_labels(self) -> bool:
        """Whether the partner could work out the labels."""
        are_randomised = self.privacy and self.privacy.epsilon <= MAX_LABEL_EPSILON
        return self.trains_encoder and not are_randomised and not self.predicts

    def disclosures(self, party: str) -> Iterator[str]:
        """What the other party learns of the patients that both have, in a steward's words."""
        if party != self.holder:
            yield "for those, the principal components of this site's columns, up to a rotation"
        elif self.shows_labels:
            yield "gradients, from which it can work out their outcomes"
        elif self.privacy and self.trains_encoder:
            yield f"their outcomes after randomised response at epsilon {self.privacy.epsilon:g}"
            yield "gradients, which also tell something of this site's features"
        else:
            yield "how they are split, at random; nothing that depends on an outcome or a feature"

    def party(self, name: str) -> str:
        """The party of that name, as the study spells it."""
        for spelling in self.parties:
            if spelling.casefold() == name.casefold():
                return spelling
        raise InputError(
            f"{name} is not a party of the study: they are {' and '.join(self.parties)}."
        )

    def table_of(self, party: str) -> Study:
        """The study with only the table features that the party holds."""
        features = {
            name: feature for name, feature in self.features.items() if name in self.parties[party]
        }
        fields: dict[str, Any] = {key: getattr(self, key) for key in Study.model_fields}
        fields |= {"features": features, "privacy": None}
        return HorizontalDesign.model_construct(**fields)

    def predicting(self, model: str) -> Self:
        """The same study, set to apply the saved model of that name."""
        return self.from_table(self.model_dump(exclude_unset=True) | {"predicts": model}, self.name)

    @model_validator(mode="before")
    @classmethod
    def _scans_apart(cls, table: Any) -> Any:
        """Move the features of type "scan" to a table of their own."""
        if not (isinstance(table, Mapping) and isinstance(table.get("features"), Mapping)):
            return table
        features = table["features"]
        scans = {
            name: feature
            for name, feature in features.items()
            if isinstance(feature, dict) and feature.get("type") == "scan"
        }
        table_features = {name: feature for name, feature in features.items() if name not in scans}
        return {"scans": scans, **table, "features": table_features}

    def objections(self) -> Iterator[str]:
        yield from super().objections()
        validation = self.validation
        split = validation.split
        at_both_parties = {self.id, self.visit, split and split.column}
        holders = Counter(
            column
            for columns in self.parties.values()
            for column in columns
            if column not in at_both_parties
        )
        needed = [self.outcome.column, *self.features, *self.scans]
        for column in holders:
            if column not in needed:
                yield f'parties lists "{column}", which is not a feature.'
        for column in needed:
            if holders[column] != 1:
                yield f'exactly one party must hold "{column}".'
        if self.holder.casefold() == self.partner.casefold() or not all(
            name.replace(" ", "").replace("-", "").replace("_", "").isalnum()
            for name in self.parties
        ):
            yield "each party needs a name of its own, of letters, digits, spaces, _ and -."
        if not holders.keys() & self.parties[self.partner]:
            yield f"{self.partner} holds no feature."
        if self.scans.keys() & self.parties[self.holder]:
            yield "the scans must be held by the party without the outcome."
        if not self.scans and self.trains_encoder:
            yield 'train_encoder needs a feature of type "scan".'
        if self.predicts and self.predicts not in self.models:
            yield f'there is no model "{self.predicts}". There are {", ".join(self.models)}.'
        if validation.repeats > MAX_REPEATS:
            yield f"a vertical study has up to {MAX_REPEATS} repeats."
        allowed = self.preprocessing.model_dump(include={"incomplete_rows", "missing_indicators"})
        refused = {
            "[preprocessing] other than incomplete_rows and missing_indicators": (
                self.preprocessing != Preprocessing(**allowed)
            ),
            "bins or knots at quantiles": self.encoding.targets,
            "fill": any(feature.fill is not None for feature in self.features.values()),
            "subgroups or leave_one_site_out": validation.subgroups
            or validation.leave_one_site_out,
            "[cohort]": self.cohort,
            "shared noise": self.privacy and self.privacy.noise == "shared",
        }
        for setting, is_used in refused.items():
            if is_used:
                yield f"a vertical study cannot have {setting}."
