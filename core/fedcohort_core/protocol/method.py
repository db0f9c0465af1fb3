"""A method: a sequence of exchanges with the sites, whose whole state is one value."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from fedcohort_core.arrays import Array, Arrays, Record, Shapes
from fedcohort_core.protocol.history import History
from fedcohort_core.protocol.request import Request
from fedcohort_core.protocol.stages import Stage
from fedcohort_core.results.results import Results, StewardResults
from fedcohort_core.site.site import Site
from fedcohort_core.study.study import Arm, Study

type Releases = Mapping[type[Request], int]
"""The kinds of request that a method may make, each with the most times that it may."""


class Method[State: Record](ABC):
    """One stage of a study, with its coordinator's half and its site's half.

    The coordinator calls `start`, then `ask` and `tell` in turn until `ask` has no more requests,
    and then `conclude` and `publish`. Each site calls `answer`. A method keeps nothing on itself:
    its state is a frozen dataclass of arrays and numbers, which is saved so that a run can resume.

    kind: its name in messages and audit logs.
    activity: what it is doing, in which {model} and {arm} are filled in.
    fits_model: whether it is a part of fitting a model.
    requests: the kinds that it may make, each as often as that kind's `times`.
    """

    kind: ClassVar[str]
    activity: ClassVar[str]
    fits_model: ClassVar[bool] = False
    requests: ClassVar[tuple[type[Request], ...]] = ()

    def __init__(
        self, study: Study, model: str = "", replicates: range | None = None, arm: Arm = "federated"
    ) -> None:
        """model: its name, unless it serves them all. replicates: by default all the study's."""
        self.study = study
        activity = self.activity.format(model=model, arm=arm.replace("_", " "))
        replicates = range(study.replicates) if replicates is None else replicates
        self.stage = Stage(self.kind, activity, replicates, model, arm, self.fits_model)

    def releases(self) -> Releases:
        """All that it may ask of a site. The exit gate refuses anything else."""
        return as_usual(*self.requests)

    def reply_shape(self, request: type[Request]) -> Shapes:
        """The arrays that a site's answer to that kind of request must have."""
        return request.reply_shape(self.study, self.stage)

    @abstractmethod
    def start(self, history: History) -> State:
        """The state before its first exchange, from what earlier methods have left."""

    @abstractmethod
    def ask(self, state: State) -> Request | None:
        """The next request to the sites, or None when it is done."""

    @abstractmethod
    def answer(self, request: Request, site: Site) -> Arrays:
        """One site's answer, before the exit gate masks it or withholds parts of it."""

    @abstractmethod
    def tell(self, state: State, answer: Arrays) -> State:
        """The state after an exchange.

        answer: the sites' total for a "sum" request, or [site, ...] for an "each" request.
        """

    def conclude(self, state: State, history: History) -> None:
        """Leave in the history what later methods need of its final state."""

    def publish(self, state: State, history: History, results: Results) -> None:
        """Add to the results what a reader may see of its final state."""

    def keep_at_site(self, site: Site, results: StewardResults) -> None:
        """Add to what a site keeps for its steward when the run has ended."""

    @property
    def expected_exchanges(self) -> int | None:
        """How many exchanges a progress bar should expect, if that is known beforehand."""
        return None

    def check(self, state: State) -> None:
        """Raises InputError if the federation cannot go on. A baseline carries on regardless."""

    def traced(self, state: State, exchanges: int, *, is_last: bool) -> Array | None:
        """The parameters to keep for a learning curve after that many exchanges, if any."""
        return None


def as_usual(*requests: type[Request]) -> dict[type[Request], int]:
    """The releases of those kinds of request, each as often as its own `times` says."""
    return {request: request.times for request in requests}


def run_alone[State: Record](method: Method[State], state: State, site: Site) -> State:
    """Take a method to its final state with one site and no network."""
    while request := method.ask(state):
        answer = method.answer(request, site)
        if request.release == "each":
            # The values of the only site, without the patients that they rest on.
            answer = {name: array[:1] for name, array in answer.items()}
        state = method.tell(state, answer)
    return state
