"""The content of results.json. In a result, None means withheld or undefined."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer

if TYPE_CHECKING:
    from fedcohort_core.saved.saved_model import SavedModel


FORMAT = 2


class Part(BaseModel):
    """A part of the results. A key that no method has filled is left out of the file."""

    model_config = ConfigDict(validate_assignment=True)

    @model_serializer(mode="wrap")
    def _without_unfilled(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        table = serialise(self)
        return {key: value for key, value in table.items() if value or key in self.model_fields_set}


class Estimate(BaseModel):
    """A figure with its 95% interval."""

    mean: float
    low: float
    high: float


type Estimates = dict[str, Estimate | None]
"""Estimates by the name of their metric."""

type CountsByName = dict[str, int | None]


class Scopes(Part):
    """Metrics on all test rows together, as a mean within sites, and at each site."""

    all: Estimates = {}
    within: Estimates = {}
    sites: dict[str, Estimates] = {}


class Curves(Part):
    """One class's ROC, precision-recall, calibration and decision curves, as lists of points.

    auprc_between: the least and the most average precision that the points allow.
    """

    thresholds: list[float]
    false_positive_rate: list[Any]
    roc: list[Any]
    recall: list[Any]
    precision_recall: list[Any]
    predicted: list[Any]
    observed: list[Any]
    net_benefit: list[Any]
    treat_all: list[Any]
    auprc_between: list[float] = []


class Heterogeneity(Estimate):
    """A random-effects mean of the sites' results, with the prediction interval for a new site.

    tau: the standard deviation between sites. smallest, largest, sites: of those that it rests on.
    """

    tau: float
    smallest: float
    largest: float
    sites: int


class LearningCurve(Part):
    """A model's test results after each of some rounds, with the bytes that a site had sent."""

    rounds: list[int]
    auroc: list[float | None]
    accuracy: list[float]
    log_loss: list[float | None]
    accuracy_step: float | None = None
    bytes_sent: list[int]


class Coefficient(BaseModel):
    """One term's coefficient, in the feature's own unit."""

    estimate: float
    std_error: float | None


class OddsRatio(BaseModel):
    """One term's odds ratio, with its 95% interval if it has a standard error."""

    mean: float
    low: float | None
    high: float | None


class ModelResults(Part):
    """What is known of one model. Its family may add keys of its own."""

    model_config = ConfigDict(extra="allow")

    type: str = ""
    strategy: str = ""
    trained_in: str = ""
    rounds: int = 0
    train_seconds: float = 0
    bytes_sent: int = 0
    kept_round: int | None = None
    kept_epoch: int | None = None
    local_epochs: int | None = None
    widths: list[int] = []
    clip: float | None = None
    l1: float | None = None
    standard_errors: Literal["model", "clustered"] | None = None
    coefficients: dict[str, Coefficient] = {}
    odds_ratios: dict[str, OddsRatio] = {}
    without_odds_ratio: dict[str, str] = {}
    knots: dict[str, list[float]] | None = None
    imputed: dict[str, float] = {}
    selected: list[str] | None = None
    search: str = ""
    selection_frequency: dict[str, float] = {}
    cautions: list[str] = []
    metrics: dict[str, Scopes] = {}
    curves: dict[str, dict[str, Curves]] = {}
    heterogeneity: dict[str, dict[str, Heterogeneity | None]] = {}
    gain: Scopes | None = None
    personal_gain: Scopes | None = None
    subgroups: dict[str, Estimates] = {}
    learning: LearningCurve | None = None
    confusion: dict[str, CountsByName] = {}
    classes: dict[str, Estimates] = {}
    loss: dict[str, list[float]] = {}


class SiteCounts(Part):
    """A site's size. excluded: its incomplete rows. offered: a party's patients before matching."""

    rows: int | None = None
    excluded: int | None = None
    patients: int | None = None
    offered: int | None = None


class TrainingPatients(Part):
    """The training patients by class: of the saved model, and of one split."""

    saved: CountsByName = {}
    split: CountsByName = {}


class Totals(BaseModel):
    """The rows and patients analysed at all sites, and the patients of the saved model."""

    rows: int | None
    patients: int | None
    training_patients: int | None


class TableCell(Part):
    """One variable at one site, or at all. absent_sites: how many have no value of it."""

    levels: CountsByName = {}
    quartiles: list[float] | None = None
    missing: int | None = 0
    absent_sites: int = 0


class SiteComparison(Part):
    """A test of whether a variable differs between sites. It is empty if none was made.

    p_adjusted_between: in place of the figures, where they would give away a withheld count.
    """

    name: str = ""
    statistic: float = 0
    df: int = 0
    p: float = 0
    p_adjusted: float = 0
    p_adjusted_between: tuple[float, float] | None = None


class TableRow(Part):
    """One variable of Table 1."""

    all: TableCell
    sites: dict[str, TableCell]
    test: SiteComparison


class Sent(BaseModel):
    """The messages of one kind that left each site, for one model or for all."""

    model: str
    kind: str
    what: str
    form: Literal["sum", "each", "relay"]
    messages: int = 0
    bytes: int = 0


class Spent(Part):
    """The privacy that one site spent, with its accountant's history."""

    epsilon: float
    delta: float
    history: list[dict[str, Any]] = []


class TradeoffPoint(BaseModel):
    """Each model's metrics in a what-if run at one epsilon, or with no privacy."""

    epsilon: float | None
    models: dict[str, Estimates]


class PrivacyResults(Part):
    """What a study with [privacy] spent. patients: their noisy number."""

    noise: str = ""
    patients: int | None = None
    sites: dict[str, Spent]
    tradeoff: list[TradeoffPoint] | None = None


class RunFacts(Part):
    """A run's name in the sites' audit logs, and the day on which it ended."""

    id: str | None = None
    date: str = ""


class Results(Part):
    """All that a run publishes. docs/results.md explains each key. An outcome may add others."""

    model_config = ConfigDict(extra="allow")

    format: int
    version: str
    study: str
    simulated: bool
    min_cell: int
    run: RunFacts = RunFacts()
    holder: str = ""
    common_patients: int | None = None
    sites: dict[str, SiteCounts] = {}
    sites_with_too_few_cases: list[str] = []
    sites_left_out_of_all: list[str] = []
    totals: Totals | None = None
    training_patients: TrainingPatients = TrainingPatients()
    distinct_training_patients: int | None = None
    training_rows: int | None = None
    attrition: dict[str, CountsByName] | None = None
    table_one: dict[str, TableRow] | None = None
    odd_features: dict[str, list[str]] = {}
    omitted_terms: dict[str, str] = {}
    quantiles: dict[str, dict[str, float]] = {}
    thresholds: dict[str, float] | None = None
    subgroups_with_remainder: list[str] = []
    privacy: PrivacyResults | None = None
    notes: list[str] = []
    models: dict[str, ModelResults] = {}
    releases: list[Sent] = []

    def model(self, name: str) -> ModelResults:
        """That model's results, which are begun if no method has published any yet."""
        if name not in self.models:
            self.models[name] = ModelResults(cautions=[])
        return self.models[name]

    def to_json(self) -> dict[str, Any]:
        """The results as plain dictionaries and lists, as results.json has them."""
        return self.model_dump(mode="json")


@dataclass
class StewardResults:
    """What a run leaves a site's steward, with nothing withheld. It never leaves the site.

    models: each model's results by its name. saved: the models to write, by their folder's name.
    oddities: how this site's features differ from the others'. messages: for the client's log.
    """

    FORMAT: ClassVar[int] = 1

    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    saved: dict[str, SavedModel] = field(default_factory=dict)
    oddities: list[str] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)


def whole(count: float) -> int | None:
    """A count as the results have it: a whole number, or None where NaN withholds it."""
    return None if math.isnan(count) else int(count)


def counts_by_name(names: Iterable[str], counts: Iterable[float]) -> CountsByName:
    """Each of those counts, as `whole` gives it, under its name."""
    return dict(zip(names, map(whole, counts), strict=True))
