"""A study as a sequence of stages, each of which one method carries out."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from fedcohort_core.site.splits import FOLDS
from fedcohort_core.study.dictionary import Number
from fedcohort_core.study.study import Arm, Study
from fedcohort_strategies.dense.settings import Logistic

_MESSAGE_VALUES = 2**21
_CURVATURE_VALUES = 2**24
_TRACED_REPLICATES = 10
TABLE_BINS = 64

_ACTIVITIES = {
    "census": "Counting patients",
    "coverage": "Counting patients",
    "table_quantiles": "Describing the patients",
    "oddities": "Comparing the sites",
    "table": "Describing the patients",
    "private_census": "Counting patients",
    "private_table": "Describing the patients",
    "private_centring": "Standardising features",
    "private_evaluation": "Testing {model}",
    "quantiles": "Standardising features",
    "scaling": "Standardising features",
    "screening": "Selecting features for {model}",
    "selection": "Selecting features for {model}",
    "tuning": "Choosing l1 for {model}",
    "training": "Training {model}",
    "intercepts": "Training {model}",
    "evaluation": "Testing {model} ({arm})",
    "subgroup": "Testing {model} in subgroups",
    "learning": "Testing {model} round by round",
    "gain": "Comparing the arms of {model}",
    "letters": "Working with the other party",
    "alignment": "Finding the common patients",
    "overlap": "Counting patients",
    "joint_results": "Testing {model}",
}
type Kind = Literal[
    "census",
    "coverage",
    "table_quantiles",
    "table",
    "oddities",
    "private_census",
    "private_table",
    "private_centring",
    "private_evaluation",
    "quantiles",
    "scaling",
    "screening",
    "selection",
    "tuning",
    "training",
    "intercepts",
    "evaluation",
    "subgroup",
    "learning",
    "gain",
    "letters",
    "alignment",
    "overlap",
    "joint_results",
]

FITTING = "screening", "selection", "tuning", "training", "intercepts"


@dataclass(frozen=True)
class Stage:
    """part: which of the study's subgroups."""

    kind: Kind
    replicates: range
    model: str = ""
    arm: Arm = "federated"
    part: int = 0

    @cached_property
    def name(self) -> str:
        if self.kind in FITTING:
            return f"{self.kind}.{self.model}.{self.replicates.start}"
        if self.kind == "subgroup":
            return f"{self.kind}.{self.model}.{self.part}"
        return f"{self.kind}.{self.model}.{self.arm}" if self.model else self.kind

    @property
    def result(self) -> str:
        """Of a gain: its key in the results."""
        return "gain" if self.arm == "local" else "personal_gain"

    @property
    def activity(self) -> str:
        return _ACTIVITIES[self.kind].format(model=self.model, arm=self.arm.replace("_", " "))


def of_study(study: Study, kind: Kind) -> Stage:
    """A stage that serves all models."""
    return Stage(kind, range(1 if "table" in kind else study.replicates))


def quantile_targets(study: Study, stage: Stage) -> list[tuple[int, float]]:
    """Each (feature, probability) to search for. Quartiles come last, and set the precision."""
    wanted = study.encoding.targets
    if stage.kind == "table_quantiles":
        numbers = [at for at, f in enumerate(study.features.values()) if isinstance(f, Number)]
        wanted = [(at, quartile) for at in numbers for quartile in (0.25, 0.5, 0.75)]
    features = sorted({feature for feature, _ in wanted})
    return [*wanted, *((feature, quartile) for feature in features for quartile in (0.25, 0.75))]


def training(study: Study, model: str) -> list[Stage]:
    """The replicates in chunks, so that messages and the coordinator's state stay bounded."""
    parameters = study.network(model).size
    if study.models[model].strategy == "newton":
        size = _CURVATURE_VALUES // (parameters**2 * (FOLDS if tunes_l1(study, model) else 1))
    else:
        copies = (1 + stops_early(study, model)) * (
            1 + (study.models[model].strategy == "scaffold")
        )
        size = _MESSAGE_VALUES // (parameters * copies)
    return [Stage("training", chunk, model) for chunk in _chunks(range(study.replicates), size)]


def screening(study: Study, model: str) -> list[Stage]:
    """The logistic fits from which the model's features are selected, in chunks as in training."""
    if not study.models[model].screens:
        return []
    size = _CURVATURE_VALUES // study.logistic_network.size**2
    return [Stage("screening", chunk, model) for chunk in _chunks(range(study.replicates), size)]


def selection(study: Study, model: str) -> Stage | None:
    wanted = study.models[model].select != "none"
    return Stage("selection", range(study.replicates), model) if wanted else None


def evaluation(study: Study, model: str) -> list[Stage]:
    """The left-out arm is one test set: each site's rows under the model that never saw it."""
    if study.privacy:
        return [Stage("private_evaluation", study.tested, model)]
    compare = [] if study.external else study.validation.compare
    wanted: dict[Arm, bool] = {
        "federated": True,
        "local": "local" in compare,
        "pooled": "pooled" in compare and study.simulated,
        "personalised": study.models[model].personalise != "none",
        "left_out": study.validation.leave_one_site_out,
    }
    return [
        Stage("evaluation", range(1) if arm == "left_out" else study.tested, model, arm)
        for arm in wanted
        if wanted[arm]
    ]


def scored(study: Study, stage: Stage) -> list[range]:
    """The chunks in which an arm's weights go to the sites; none if a site has or makes them."""
    sent = {"federated": study.replicates, "pooled": study.tested.stop}.get(stage.arm, 0)
    return _chunks(range(sent), _MESSAGE_VALUES // study.network(stage.model).size)


def subgroups(study: Study, model: str) -> list[Stage]:
    return [Stage("subgroup", study.tested, model, part=at) for at in range(len(study.subgroups))]


def gains(study: Study, model: str) -> list[Stage]:
    """The arms to set against the federated one, patient by patient."""
    arms = evaluation(study, model)
    return [replace(stage, kind="gain") for stage in arms if stage.arm in ("local", "personalised")]


def learning(study: Study, model: str) -> Stage:
    """The replicates whose weights are kept along the way: none if a message couldn't hold one."""
    room = _MESSAGE_VALUES // (study.network(model).size * len(traced_rounds(study, model)))
    first = range(0) if study.privacy or study.external else training(study, model)[0].replicates
    traced = range(study.tested.start, min(study.tested.stop, first.stop))
    return Stage("learning", traced[: min(room, _TRACED_REPLICATES)], model)


def traced_rounds(study: Study, model: str) -> list[int]:
    """Rounds a fifth apart."""
    rounds, last = [1], most_rounds(study, model)
    while rounds[-1] < last:
        rounds.append(min(max(rounds[-1] + 1, round(rounds[-1] * 1.2)), last))
    return rounds


def tunes_l1(study: Study, model: str) -> bool:
    settings = study.models[model]
    return isinstance(settings, Logistic) and settings.l1 == "auto"


def stops_early(study: Study, model: str) -> bool:
    """Whether it is a network that keeps the round in which a held-out fold did best."""
    settings = study.models[model]
    is_open_ended = not (settings.rounds or study.privacy)
    return is_open_ended and bool(settings.hidden) and settings.strategy != "fedma"


def runs_until_settled(study: Study, model: str) -> bool:
    """Whether it is a logistic model that takes steps until its weights stop moving."""
    settings = study.models[model]
    is_open_ended = not (settings.rounds or study.privacy)
    return is_open_ended and not settings.hidden and settings.strategy != "newton"


def leaves_folds_out(study: Study) -> bool:
    return any(tunes_l1(study, model) or stops_early(study, model) for model in study.models)


def most_rounds(study: Study, model: str) -> int:
    """Exchanges. A round of FedMA is a pass, which takes one for each layer."""
    settings = study.models[model]
    if settings.strategy == "fedma":
        return (settings.rounds or 3) * (len(settings.hidden) + 1)
    private = 60 if settings.strategy == "private_gd" else 20
    return settings.rounds or (private if study.privacy else 300)


def _chunks(replicates: range, size: int) -> list[range]:
    size = max(size, 1)
    return [replicates[start : start + size] for start in range(0, len(replicates), size)]
