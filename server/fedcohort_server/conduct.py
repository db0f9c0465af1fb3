"""A study from its first exchange to its results: one loop over its design's methods."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from fedcohort_core.protocol.history import History
from fedcohort_core.results.results import FORMAT, Results, Sent
from fedcohort_core.saved.saved_model import SavedModel
from fedcohort_core.study.study import Study
from fedcohort_server.driver import Driver


@dataclass(frozen=True)
class Findings:
    """What a run has found. The history holds every replicate's parameters."""

    results: Results
    history: History

    def models(self, study: Study) -> dict[str, SavedModel]:
        """The models to save. A vertical study has none, since its parties keep the shares."""
        history = self.history
        return {
            name: study.saved_model(name, history.parameters(name)[0], history.scaling)
            for name in history.fitted_models
        }


def conduct(
    study: Study,
    driver: Driver,
    *,
    saved: SavedModel | None = None,
    pooled: Callable[[str], Any] | None = None,
) -> Findings:
    """Run every method of the study. saved, pooled: as in `History`."""
    history = driver.new_history()
    history.saved = saved
    history.pooled = pooled
    results = Results(
        format=FORMAT,
        version=version("fedcohort"),
        study=study.name,
        simulated=study.simulated,
        min_cell=history.min_cell,
        notes=[],
        models={},
    )
    for method in study.methods():
        method.publish(driver.run(method, history), history, results)
    results.releases = _sent(history)
    study.complete(history, results)
    return Findings(results, history)


def _sent(history: History) -> list[Sent]:
    """What left each site, which is the same for all."""
    by_kind: dict[tuple[str, str], Sent] = {}
    for release in history.plan.values():
        times = history.times_asked(release)
        if times and release.size:
            model = release.stage.model
            request = release.request
            unsent = Sent(
                model=model, kind=request.wire_name, what=request.sends, form=request.release
            )
            sent = by_kind.setdefault((model, request.wire_name), unsent)
            sent.messages += times
            sent.bytes += times * release.bytes
    return list(by_kind.values())
