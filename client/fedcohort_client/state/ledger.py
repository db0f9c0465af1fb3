"""The privacy that a site has spent, across studies and restarts.

A run is charged its study's whole (epsilon, delta) in the transaction of its first release. Runs
add up plainly, which holds however each was chosen. The charges are entries of the audit log too.
"""

from pydantic import BaseModel, TypeAdapter

from fedcohort_client.state.audit import Entry
from fedcohort_client.state.store import Store
from fedcohort_core.study.study import Study


class Charge(BaseModel):
    study: str
    digest: str
    run: str
    epsilon: float
    delta: float


_CHARGES = TypeAdapter(list[Charge])


def charges(store: Store) -> list[Charge]:
    return _CHARGES.validate_json(store.fact("ledger") or "[]")


def is_charged(store: Store, study: Study, run: str) -> bool:
    return any((charge.digest, charge.run) == (study.digest, run) for charge in charges(store))


def spent(store: Store) -> tuple[float, float]:
    found = charges(store)
    return sum(charge.epsilon for charge in found), sum(charge.delta for charge in found)


def charge(store: Store, study: Study, run: str) -> None:
    """Within a transaction."""
    assert study.privacy
    cost = study.privacy
    new = Charge(
        study=study.name, digest=study.digest, run=run, epsilon=cost.epsilon, delta=cost.delta
    )
    store.set_fact("ledger", _CHARGES.dump_json([*charges(store), new]).decode())
    detail = f"epsilon {cost.epsilon:g}, delta {cost.delta:g}"
    store.log(Entry(study=study.name, run=run, kind="Charge", form="control", detail=detail))
