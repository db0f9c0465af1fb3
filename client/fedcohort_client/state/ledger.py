"""The ledger records the privacy that a site has spent, across studies and restarts.

A run is charged its study's whole (epsilon, delta) in the transaction of its first release. Runs
add up plainly, which holds however each was chosen. The charges are entries of the audit log too.
"""

from pydantic import BaseModel, TypeAdapter

from fedcohort_client.state.audit import Entry
from fedcohort_client.state.store import Store
from fedcohort_core.study.study import Study


class Charge(BaseModel):
    """The privacy cost of one run. digest: that of its study."""

    study: str
    digest: str
    run: str
    epsilon: float
    delta: float


_CHARGES = TypeAdapter(list[Charge])


def charges(store: Store) -> list[Charge]:
    """Return every charge so far, the oldest first."""
    return _CHARGES.validate_json(store.fact("ledger") or "[]")


def is_charged(store: Store, study: Study, run: str) -> bool:
    """Whether this run of the study has been charged already."""
    return any((charge.digest, charge.run) == (study.digest, run) for charge in charges(store))


def spent(store: Store) -> tuple[float, float]:
    """Return the total epsilon and the total delta of all charges."""
    ledger = charges(store)
    epsilon = sum(charge.epsilon for charge in ledger)
    delta = sum(charge.delta for charge in ledger)
    return epsilon, delta


def charge(store: Store, study: Study, run: str) -> None:
    """Charge a run its study's whole budget, and log that. Call it within a transaction."""
    assert study.privacy
    cost = study.privacy
    new_charge = Charge(
        study=study.name, digest=study.digest, run=run, epsilon=cost.epsilon, delta=cost.delta
    )
    store.set_fact("ledger", _CHARGES.dump_json([*charges(store), new_charge]).decode())
    detail = f"epsilon {cost.epsilon:g}, delta {cost.delta:g}"
    store.log(Entry(study=study.name, run=run, kind="Charge", form="control", detail=detail))
