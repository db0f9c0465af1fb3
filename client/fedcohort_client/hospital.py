"""Everything that one hospital brings to a study."""

import logging
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Self

from fedcohort_client.policy import Policy, read_policy
from fedcohort_client.state.store import Store, StoredMemory
from fedcohort_core.errors import InputError
from fedcohort_core.protocol.identity import read_code
from fedcohort_core.protocol.kit import Kit
from fedcohort_core.protocol.plan import Plan, plan
from fedcohort_core.protocol.refusals import Refusal, RefusedError
from fedcohort_core.site.rows import Rows
from fedcohort_core.site.site import Site
from fedcohort_core.study.study import Study
from fedcohort_strategies.designs.vertical.party import Party, PartyRows
from fedcohort_strategies.designs.vertical.share import Share
from fedcohort_strategies.designs.vertical.study import VerticalStudy
from fedcohort_strategies.studies import load_share, read_study

if TYPE_CHECKING:
    from fedcohort_client.vertical.correspondence import Correspondence

log = logging.getLogger("fedcohort.client")


@dataclass
class Hospital:
    """A hospital's kit, study, policy, store and rows.

    rows: returns the rows as they are now, so that a changed file is noticed.
    folder: where the site's own results go; None in simulation.
    new_run: the steward agrees to one run that need not repeat an earlier one of this study, and
        whose patients may be nearly those of any earlier run.
    roster: the code of the sites that the steward has confirmed, if any.
    share, correspondence: in a vertical study, the model to predict with, and the conversation.
    """

    kit: Kit
    study: Study
    policy: Policy
    store: Store
    rows: Callable[[], Rows]
    folder: Path | None = None
    new_run: bool = False
    share: Share | None = None
    roster: str | None = None
    correspondence: Correspondence | None = field(default=None, init=False)
    _site: Site | None = field(default=None, init=False)
    _sites: list[str] = field(default_factory=list, init=False)
    _plan: Plan | None = field(default=None, init=False)

    @classmethod
    def open(
        cls,
        kit: Path,
        study: Path,
        data: Path,
        state: Path | None,
        new_run: bool,
        *,
        mapping: Path | None = None,
        predict: Path | None = None,
        roster: str | None = None,
    ) -> Self:
        """Read a deployed hospital's files, and open its store.

        state: the store's folder, if not the kit. predict: a share of a vertical model to apply.
        """
        try:
            roster = None if roster is None else read_code(roster)
        except ValueError as error:
            raise InputError(f"--roster cannot be used: {error}.") from None
        site_kit = Kit.read(kit, "site")
        site_study = read_study(study)
        policy = read_policy(kit)
        share = load_share(predict) if predict else None
        if share:
            party = share.study.party(site_kit.name)
            if share.study.digest != site_study.digest or share.party != party:
                raise InputError(f"{predict} is not {site_kit.name}'s share of a model of {study}.")
            site_study = share.study.predicting(share.name)
            new_run = True
        site_study.require_site(site_kit.name)
        rows = _watched(site_study, data, site_kit.name, kit, mapping)
        folder = state or kit
        try:
            store = Store.open(folder)
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"Cannot keep this site's state in {folder}: {error}. "
                "Make room there, or give a folder that can be written with --state."
            ) from None
        return cls(site_kit, site_study, policy, store, rows, folder, new_run, share, roster)

    def join(self, sites: list[str]) -> None:
        """Take the run's sites, on which the study's replicates and so its plan depend."""
        if sites != self._sites:
            self.study = self.study.with_site_count(len(sites))
            self._sites = sites
            self._site = None
            self._plan = None

    @property
    def plan(self) -> Plan:
        """All that the study allows this site to release."""
        self._plan = self._plan or plan(self.study)
        return self._plan

    @property
    def site(self) -> Site:
        """The site that methods work on, which is built afresh if the rows have changed."""
        rows = self.rows()
        if self._site is None or self._site.rows is not rows:
            self._site = Site(
                self.study,
                rows,
                self.store.secret,
                memory=StoredMemory(self.store, self.study.digest),
                place=self._sites.index(self.kit.name),
                min_cell=self.policy.min_cell,
            )
        return self._site

    @property
    def party(self) -> Party:
        """The party that this hospital is in a vertical study."""
        study = self.study
        rows = self.rows()
        assert isinstance(study, VerticalStudy)
        assert isinstance(rows, PartyRows)
        memory = StoredMemory(self.store, study.digest)
        name = study.party(self.kit.name)
        return Party(study, name, rows, self.store.secret, memory, self.policy.min_cell)

    def forget(self) -> None:
        """Drop what earlier exchanges told this site, and its patients' scores."""
        self.store.forget_memory(self.study.digest)
        self._site = None
        self.correspondence = None


def _watched(
    study: Study, data: Path, site: str, kit: Path, mapping_file: Path | None
) -> Callable[[], Rows]:
    """Make a function that gives the site's rows, and reads them again only after a change."""
    # Imported here so that a simulated site, which is handed its rows, needs no Arrow.
    from fedcohort_client.briefing import describe_counts
    from fedcohort_client.sources import read_rows, version
    from fedcohort_client.tables.mapping import read_mapping

    mapping = read_mapping(mapping_file, kit)

    @lru_cache(maxsize=1)
    def read(_version: object) -> Rows:
        rows = read_rows(study, data, site=site, mapping=mapping)
        for line in describe_counts(rows.counts):
            log.info(line)
        return rows

    def rows() -> Rows:
        try:
            return read(version(data))
        except OSError as error:
            raise RefusedError(Refusal.DATA, f"Cannot read {data}: {error.strerror}.") from None
        except InputError as error:
            raise RefusedError(Refusal.DATA, str(error)) from None

    return rows
