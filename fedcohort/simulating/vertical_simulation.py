"""A vertical study on this machine, with the arms that only a simulation can have."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from threadpoolctl import threadpool_limits

from fedcohort.simulating.simulated_sites import secret_of
from fedcohort_strategies.designs.vertical import parts
from fedcohort_strategies.designs.vertical.assessment import Tested
from fedcohort_strategies.designs.vertical.methods import ArmFigures
from fedcohort_strategies.designs.vertical.party import Party, PartyRows
from fedcohort_strategies.designs.vertical.study import VerticalStudy
from fedcohort_strategies.designs.vertical.training import holder

type Arms = dict[str, dict[str, ArmFigures]]
HOMES = "parties"


def clear_arms(study: VerticalStudy, rows: Mapping[str, PartyRows]) -> Arms:
    """Train and test the arms that need both parties' rows in the clear, by model and arm."""
    holding_party, partner = (
        Party(study, name, rows[name], secret_of(study, name))
        for name in (study.holder, study.partner)
    )
    arms_by_model: Arms = {name: {} for name in study.models}
    for arm in ("pooled", "partner"):
        with threadpool_limits(1):
            trained = parts.in_the_clear(holding_party, partner, arm)
        for name, arms in arms_by_model.items():
            tested = Tested(trained, name, arm, holder.randomised(trained))
            if tested.fewest >= trained.min_cell:
                arms[arm] = ArmFigures(tested.outgoing(), *tested.risk_bins())
    return arms_by_model


def gather(study: VerticalStudy, homes: Path, out: Path) -> None:
    """Move into a run's folder what each party would keep at home."""
    for party in study.parties:
        (party_results,) = (homes / party / "results").iterdir()
        for name in study.models:
            shutil.copytree(
                party_results / "models" / name, out / "models" / name / party, dirs_exist_ok=True
            )
        ignore = shutil.ignore_patterns("models")
        shutil.copytree(party_results, out / HOMES / party, ignore=ignore, dirs_exist_ok=True)
