"""The coordinator of one run: from the roll call to the published folder."""

import errno
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from flwr.app import Context, RecordDict
from flwr.serverapp import Grid, ServerApp
from threadpoolctl import threadpool_limits

from fedcohort_core.errors import InputError
from fedcohort_core.protocol.handshake import Hello
from fedcohort_core.protocol.plan import plan
from fedcohort_core.results.results import RunFacts, TradeoffPoint
from fedcohort_core.saved.saved_model import SavedModel
from fedcohort_core.study.study import Study
from fedcohort_server import run_folder
from fedcohort_server.checkpoints import Checkpoints
from fedcohort_server.conduct import Findings, conduct
from fedcohort_server.driver import Driver, Progress
from fedcohort_server.queue_grid import log
from fedcohort_server.roll_call import Federation, RollCall
from fedcohort_server.secure_grid import SecureSumGrid

_DISK_RETRY_SECONDS = 2.0


@dataclass
class Coordinator:
    """One run of one study.

    out: where to publish it, if anywhere. checkpoints: None if it need not resume.
    pooled, tradeoff: given only in simulation. saved: the model to validate, if any.
    """

    study: Study
    study_text: str
    federation: Federation
    out: Path | None
    checkpoints: Checkpoints | None = None
    pooled: Callable[[str], Any] | None = None
    progress: Progress | None = None
    tradeoff: list[TradeoffPoint] | None = None
    saved: SavedModel | None = None
    findings: Findings | None = None

    def run_on(self, grid: Grid) -> None:
        """Run the ServerApp on one of fedcohort's own grids."""
        app = ServerApp()
        app.main()(lambda grid, _: self.main(grid))
        app(grid, Context(grid.run.run_id, 0, {}, RecordDict(), {}))

    def main(self, grid: Grid) -> None:
        """Conduct the study and publish it, unless that is done, and then tell the sites."""
        checkpoints = self.checkpoints
        # A simulation's noise must follow from the seed, and so its run's name is always the same.
        run = checkpoints.record.run if checkpoints else "0" * 16
        hello = Hello(run=run, study=self.study.canonical)
        ineligible = checkpoints.record.ineligible if checkpoints else []
        sites_are_fixed = checkpoints and checkpoints.record.fixed
        if self.study.cohort and self.study.cohort.min_cases and not sites_are_fixed:
            ineligible = self._dismiss(grid, hello)
        secure_grid = SecureSumGrid(grid, self.federation, plan(self.study), hello)
        is_published = checkpoints and self.out and run_folder.is_finished(self.out)
        if not is_published:
            self._publish(self._conduct(secure_grid, run, ineligible))
        self._say_farewell(secure_grid)

    def _conduct(self, grid: SecureSumGrid, run: str, ineligible: list[str]) -> Findings:
        """Fix the sites, take them through the study, and add the run's facts to the findings."""
        checkpoints = self.checkpoints
        grid.roll.agree_keys()
        if checkpoints:
            _with_room(lambda: checkpoints.update(fixed=True))
        driver = Driver(grid, checkpoints, self.progress or (lambda *_: None))
        # One thread, so that the last bits don't depend on this machine's cores.
        with threadpool_limits(1):
            self.findings = conduct(self.study, driver, saved=self.saved, pooled=self.pooled)
        results = self.findings.results
        results.sites_with_too_few_cases = ineligible
        results.run = RunFacts(
            id=None if self.study.simulated else run,
            date=datetime.now(UTC).date().isoformat(),
        )
        if self.tradeoff:
            assert results.privacy
            results.privacy.tradeoff = self.tradeoff
        return self.findings

    def _say_farewell(self, grid: SecureSumGrid) -> None:
        """Tell the sites that the run has ended, and delete the state kept for resuming it."""
        checkpoints = self.checkpoints
        if not checkpoints:
            grid.roll.farewell(grid.sites, lambda _: None)
            return

        def note_told(site: str) -> None:
            checkpoints.update(told=[*checkpoints.record.told, site])

        checkpoints.delete_totals()
        awaited = set(grid.sites) - set(checkpoints.record.told)
        grid.roll.farewell(awaited, note_told)
        checkpoints.delete()

    def _dismiss(self, grid: Grid, hello: Hello) -> list[str]:
        """Leave out the sites with too few cases, before any is asked for a sum."""
        roll = RollCall(grid, self.federation, hello)
        leaving = roll.ineligible()
        sites = [site for site in self.federation.sites if site not in leaving]
        if self.checkpoints and sites:
            self.checkpoints.update(sites=sites, ineligible=leaving, fixed=True)
        roll.farewell(leaving, lambda _: None)
        if not sites:
            raise InputError("No site has the cohort's min_cases. `fedcohort cohort` shows why.")
        self.federation = replace(self.federation, sites=sites)
        self.study = self.study.with_site_count(len(sites))
        return leaving

    def _publish(self, findings: Findings) -> None:
        if out := self.out:
            _with_room(lambda: run_folder.publish(out, self.study, self.study_text, findings))


def _with_room(write: Callable[[], None]) -> None:
    """Write, and wait for free disk if need be, rather than lose hours of the hospitals' work."""
    warned = False
    while True:
        try:
            return write()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            if not warned:
                log.warning("The coordinator's disk is full. Waiting until there is room.")
            warned = True
            time.sleep(_DISK_RETRY_SECONDS)
