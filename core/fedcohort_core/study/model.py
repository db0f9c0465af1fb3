"""What a model family must supply. `fedcohort_strategies.registry` lists the families."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import Field

from fedcohort_core.arrays import Array
from fedcohort_core.errors import InputError
from fedcohort_core.settings import Settings

if TYPE_CHECKING:
    from fedcohort_core.protocol.history import History
    from fedcohort_core.protocol.method import Method
    from fedcohort_core.protocol.stages import Stage
    from fedcohort_core.results.results import ModelResults, Results
    from fedcohort_core.results.sections import Section
    from fedcohort_core.saved.onnx_model import Graph
    from fedcohort_core.site.site import Site
    from fedcohort_core.study.study import Study


MAX_PARAMETERS = 2**26


class CurvePoints(NamedTuple):
    """Where training keeps a model's parameters for its learning curve.

    stage: the one that trains those replicates. rounds: counted in exchanges.
    """

    stage: Stage
    replicates: range
    rounds: list[int]


class Standardisation(NamedTuple):
    """How terms become a model's inputs: (term - mean) * factor. Each array is [term]."""

    mean: Array
    factor: Array


class Model(Settings, ABC):
    """One table under [models]. Its fields are the table's keys, among them a literal `type`.

    A family must supply the four abstract methods. The others have defaults that suit a family
    with no further features.
    """

    saved: str | None = Field(
        None, description="A saved model's folder at the coordinator, to test with no training."
    )

    # Each family declares this key itself, since its place is part of a study's digest.
    if TYPE_CHECKING:
        type: str

    @abstractmethod
    def count_parameters(self, study: Study) -> int:
        """The length of the flat array that holds one fitted model."""

    @abstractmethod
    def fitting(self, study: Study, name: str) -> Iterator[Method[Any]]:
        """The methods that fit every replicate, and give the history their parameters.

        Which they are depends on no data. A site alone runs them too, for the baselines.
        """

    @abstractmethod
    def scores(self, study: Study, parameters: Array, inputs: Array) -> Array:
        """The fitted model's scores, [row, output], of standardised inputs, [row, term]."""

    @abstractmethod
    def kind_in_words(self, study: Study) -> str:
        """What the methods section calls it, such as "logistic regression"."""

    def objections(self, study: Study, name: str) -> Iterator[str]:
        """Each reason why the study cannot have this model."""
        if (size := self.count_parameters(study)) > MAX_PARAMETERS:
            yield f'the model "{name}" has {size:,} parameters; the limit is {MAX_PARAMETERS:,}.'

    def exposures(self, name: str) -> Iterator[str]:
        """Each way in which fitting it shows the coordinator one site's own model or sums."""
        return iter(())

    @property
    def strategy_name(self) -> str:
        """How it is fitted, in a word, for the results."""
        return self.type

    @property
    def needs_privacy(self) -> bool:
        """Whether it has a setting that only a private study can use."""
        return False

    @property
    def heavy_modules(self) -> list[str]:
        """The modules that take seconds to import, which a site loads before the first round."""
        return []

    def leaves_folds_out(self, study: Study, name: str) -> bool:
        """Whether fitting sends sums over only some folds, each of which must then hide a term."""
        return False

    def learning_curve(self, study: Study, name: str) -> CurvePoints | None:
        """Where its fitting is traced, or None if it has no rounds to show."""
        return None

    @property
    def is_personalised(self) -> bool:
        """Whether each site adapts a copy, which adds the arm "personalised"."""
        return False

    def personalised(self, site: Site, name: str, shared: Array) -> Array:
        """The site's own copy of the shared parameters. Both are [replicate, parameter]."""
        return shared

    def restandardised(
        self, study: Study, parameters: Array, fitted: Standardisation, saved: Standardisation
    ) -> Array:
        """The parameters to save beside means and spreads that are rounded to hide their counts.

        A family that can make up for the rounding does so here. The results are of the saved
        model either way.
        """
        return parameters

    def architecture(self) -> dict[str, Any]:
        """The keys that fix what the parameters mean, which a study that validates it repeats."""
        return {}

    def card(self, study: Study) -> dict[str, Any]:
        """What model.json says of it, for a reader who has no fedcohort."""
        return {}

    def count_values_a_row(self, study: Study) -> int:
        """The most numbers that `scores` holds at once for one row, to size a batch of rows by."""
        return len(study.encoding.terms)

    def onnx_scores(self, graph: Graph, study: Study, parameters: Array, inputs: str) -> str:
        """Add `scores` to an ONNX graph, and return the name of their node."""
        raise InputError(f'A model of type "{self.type}" has no ONNX form.')

    def publish(self, study: Study, name: str, history: History, results: ModelResults) -> None:
        """Add to the results what can be said only once all of its fitting is done."""

    def fitting_in_words(self, study: Study, name: str, results: Results) -> str:
        """The rest of the methods section's sentence after `kind_in_words`, and any others."""
        return "."

    def balancing_in_words(self) -> str:
        """How its training rows were rebalanced, or "" if they were not."""
        return ""

    def updating_in_words(self) -> str:
        """The verb for what each site did to its personalised copy, or "" if there is none."""
        return ""

    def count_epochs_a_round(self, results: ModelResults) -> int:
        """The passes over a site's rows in one round of its learning curve."""
        return 1

    def concerns(self, results: ModelResults) -> Iterator[str]:
        """What a statistical reviewer would ask about how it was fitted."""
        return iter(())

    def sections(self, study: Study, name: str, results: ModelResults) -> Iterator[Section]:
        """Its own sections of the report, which follow those on its performance."""
        return iter(())
