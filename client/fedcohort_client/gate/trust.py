"""Which other sites a hospital trusts to be real.

Masks hide a site's numbers only among sites that the coordinator does not control. So a site
remembers the identities of its first run, and takes any others only on its steward's word.
"""

from collections.abc import Iterator

from pydantic import BaseModel

from fedcohort_client import policy
from fedcohort_client.hospital import Hospital
from fedcohort_core.protocol.identity import roster_code
from fedcohort_core.protocol.refusals import Refusal, RefusedError

_FACT = "trusted identities"
_GIVE_CODE = "start the client with --roster and that code."
_COMPARE = (
    "Telephone each other site's steward, and compare it with the code that their own client "
    "printed. A code from the coordinator or the investigator proves nothing. If all are the same, "
)


class _Trusted(BaseModel):
    """The other sites that a site knows.

    identities: each one's public key by its name.
    is_confirmed: whether the steward gave their code. If not, they are those of the first run.
    """

    identities: dict[str, str] = {}
    is_confirmed: bool = False


def admit(hospital: Hospital, identities: dict[str, str]) -> None:
    """Remember a roster's identities, or raise RefusedError if the steward must confirm them.

    identities: each site's public key by its name, with this site's among them.
    """
    code = roster_code(identities)
    if hospital.policy.roster not in (None, code):
        cause = f"This site's {policy.FILE} demands the roster {hospital.policy.roster}."
        raise _refusal(cause, identities, f"put that code in {policy.FILE}.")
    if hospital.roster not in (None, code):
        cause = f"--roster gives {hospital.roster}, which is mistyped or is another roster's code."
        raise _refusal(cause, identities)
    others = {site: key for site, key in identities.items() if site != hospital.kit.name}
    trusted = _trusted(hospital)
    if code in (hospital.policy.roster, hospital.roster):
        # Sites that were only taken on trust may have been invented, so they are dropped.
        kept = trusted.identities if trusted and trusted.is_confirmed else {}
        _store(hospital, _Trusted(identities=kept | others, is_confirmed=True))
    elif _awaits_first_code(hospital):
        raise _refusal(f"This site's {policy.FILE} takes no site on trust.", identities)
    elif trusted is None:
        _store(hospital, _Trusted(identities=others))
    elif strangers := list(_strangers(others, trusted)):
        raise _refusal(" ".join(strangers), identities)


def still_admits(hospital: Hospital, code: str) -> bool:
    """Whether a roster that was admitted meets what the steward has demanded since."""
    return {hospital.policy.roster, hospital.roster} <= {None, code} and not _awaits_first_code(
        hospital
    )


def describe(identities: dict[str, str]) -> str:
    """Name a roster's sites and give its code, for the steward."""
    return f"{', '.join(sorted(identities))}, with the roster's code {roster_code(identities)}"


def _trusted(hospital: Hospital) -> _Trusted | None:
    stored = hospital.store.fact(_FACT)
    return _Trusted.model_validate_json(stored) if stored else None


def _store(hospital: Hospital, trusted: _Trusted) -> None:
    hospital.store.set_fact(_FACT, trusted.model_dump_json())


def _awaits_first_code(hospital: Hospital) -> bool:
    if hospital.policy.trust_first_roster:
        return False
    trusted = _trusted(hospital)
    return not (trusted and trusted.is_confirmed)


def _strangers(others: dict[str, str], trusted: _Trusted) -> Iterator[str]:
    """Say, for each site whose identity is not a trusted one, what is wrong with it."""
    for site, key in sorted(others.items()):
        if site not in trusted.identities:
            yield f"{site} is new to this site."
        elif key != trusted.identities[site]:
            yield (
                f"{site} has another identity than before: it has lost its state folder, or "
                "someone is posing as it."
            )


def _refusal(cause: str, identities: dict[str, str], remedy: str = _GIVE_CODE) -> RefusedError:
    return RefusedError(
        Refusal.UNCONFIRMED_ROSTER,
        f"{cause} The coordinator lists {describe(identities)}. {_COMPARE}{remedy}",
    )
