"""A hospital's part in a run: joining it, agreeing mask keys, and leaving it.

What a site has answered for a study binds it from run to run. Two totals that differ by one site
or one patient would give that difference away, so only the steward can start afresh.
"""

import hashlib
import hmac
import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal

from cryptography.exceptions import InvalidTag
from pydantic import BaseModel

from fedcohort_client import own_results
from fedcohort_client.gate import trust
from fedcohort_client.hospital import Hospital, log
from fedcohort_client.state import ledger
from fedcohort_client.state.earlier_patients import EarlierPatients
from fedcohort_core.protocol import secure_sum
from fedcohort_core.protocol.envelope import PROTOCOL
from fedcohort_core.protocol.handshake import Finish, Greeting, Hello, Roster, SharedKey
from fedcohort_core.protocol.identity import Identity, roster_code
from fedcohort_core.protocol.kit import name_of
from fedcohort_core.protocol.refusals import Refusal, RefusedError
from fedcohort_core.protocol.secure_sum import Masks
from fedcohort_strategies.designs.vertical.encryption.sealing import Seal
from fedcohort_strategies.designs.vertical.study import VerticalStudy

_COUNT_STEP = 5
_NEW_RUN = (
    "If you agree to a new run, start the client with --new-run. The coordinator must start that "
    "run with another --out, unless it already has. By comparing the two runs, the coordinator may "
    "learn about the patients or the sites that are in only one of them."
)


class Engagement(BaseModel):
    """What a site stores about its latest run of a study.

    roster: the code of the sites' identities.
    data: digest of the rows. private_key, public_keys: for masks, in hex. keying: their name.
    phase: "finished" once the coordinator has said so, and "left" once the client has stopped.
    protocol: its version when the site joined the run.
    shared_key: the sites' key for blinding, in hex. fresh_starts: how often answers were forgotten.
    has_begun: whether the site has answered a request of this run.
    patients_recorded: whether the store has the run's patients, to compare later runs with.
    """

    run: str = ""
    data: str = ""
    sites: list[str] = []
    roster: str = ""
    private_key: str = ""
    public_keys: dict[str, str] = {}
    keying: str = ""
    phase: Literal["running", "finished", "left"] = "running"
    protocol: int = 1
    shared_key: str = ""
    fresh_starts: int = 0
    has_begun: bool = False
    patients_recorded: bool = False


class Membership:
    """A hospital's handshake with a run, and the engagement that it stores.

    Its changes must be made within a transaction of the store.
    """

    def __init__(self, hospital: Hospital) -> None:
        self._hospital = hospital
        self._study = hospital.study.digest

    @property
    def engagement(self) -> Engagement:
        """What the store now holds about the site's run of this study."""
        return _parsed(self._hospital.store.fact(f"engagement {self._study}") or "{}")

    def update(self, **changes: Any) -> None:
        """Store new values for these fields of the engagement."""
        changed = self.engagement.model_copy(update=changes)
        self._hospital.store.set_fact(f"engagement {self._study}", changed.model_dump_json())

    def greet(self, hello: Hello) -> Greeting:
        """Join or rejoin a run, if the site's rules allow it, and offer a fresh mask key."""
        hospital = self._hospital
        store = hospital.store
        study = hospital.study
        if hashlib.sha256(hello.study.encode()).hexdigest() != self._study:
            differences = _differences(json.loads(study.canonical), json.loads(hello.study))
            raise RefusedError(
                Refusal.STUDY,
                "The coordinator's study file differs from this site's:\n"
                + "\n".join(f"  {line}" for line in list(differences)[:40])
                + "\nAgree on one study file, and start the client with it.",
            )
        earlier_release = hello.run == self.engagement.run and self.engagement.protocol != PROTOCOL
        if earlier_release and store.has_answered(self._study):
            raise RefusedError(
                Refusal.EARLIER_RELEASE,
                "This site began this run under an earlier release of fedcohort, and cannot go on "
                "with it. Have the coordinator start a new run with another --out.",
            )
        paid = ledger.is_charged(store, study, hello.run)
        hospital.policy.require(study, hospital.kit.name, None if paid else ledger.spent(store))
        if hello.run != self.engagement.run:
            if study.noised and store.has_answered(self._study) and (paid or not hospital.new_run):
                raise RefusedError(
                    Refusal.SPENT,
                    "This site has already spent this study's privacy budget in another run. If "
                    "you agree to spend it again, start the client with --new-run.",
                )
            hospital.forget()
            self.update(has_begun=False)
        # The steward may agree only after a first refusal of this run, and that is still in time.
        if hospital.new_run and not self.engagement.has_begun and store.has_answered(self._study):
            store.forget_answers(self._study)
            self.update(fresh_starts=self.engagement.fresh_starts + 1)
        if hospital.store.has_answered(self._study):
            self.check_data()
        self._compare_patients()
        private_key = secure_sum.new_key()
        self.update(
            run=hello.run,
            data=hospital.rows().digest,
            private_key=private_key.hex(),
            keying="",
            shared_key="",
            phase="running",
            protocol=PROTOCOL,
            patients_recorded=False,
        )
        public_key = secure_sum.public_key(private_key)
        eligible = study.has_enough_cases(hospital.rows())
        if not eligible:
            log.warning("%s has fewer cases than the study's min_cases.", hospital.kit.name)
        patients = self._declared_patients() if eligible else 0
        min_cell = hospital.policy.min_cell
        identity = Identity(store.secret)
        return Greeting.sign(
            hospital.kit, identity, hello, public_key, min_cell, eligible, patients
        )

    def accept(self, roster: Roster) -> str:
        """Take the run's sites and their mask keys, if the site's rules allow that roster.

        Returns the sites and their code, in words.
        """
        hospital = self._hospital
        engagement = self.engagement
        if not engagement.private_key or engagement.keying:
            raise RefusedError(Refusal.STALE_KEYS, "A roster came without a hello.")
        greetings = self._verified_greetings(roster)
        keys = {site: greeting.mask_key for site, greeting in greetings.items()}
        sites = sorted(keys)
        expected = hospital.study.roster(sites) or sites
        if sorted(map(str.casefold, sites)) != sorted(map(str.casefold, expected)):
            raise RefusedError(Refusal.BAD_KEYS, "The roster is not the study's two parties.")
        identities = {site: greeting.identity for site, greeting in greetings.items()}
        if hospital.store.has_answered(self._study):
            self._require_same_sites(identities)
        if not isinstance(hospital.study, VerticalStudy):
            self._require_other_sites(
                [greeting for site, greeting in greetings.items() if site != hospital.kit.name]
            )
        if len(sites) == 1 and not hospital.policy.allow_own_model:
            raise RefusedError(
                Refusal.POLICY,
                "With no other site the coordinator would see this site's own model, and this "
                "site's policy.toml sets allow_own_model = false.",
            )
        trust.admit(hospital, identities)
        self.update(
            sites=sites, roster=roster_code(identities), public_keys=keys, keying=roster.keying
        )
        description = trust.describe(identities)
        log.info("Taking part in a run of %d sites: %s.", len(sites), description)
        return description

    def deal_shared_key(self) -> SharedKey:
        """Seal the shared key for every site, if this is the roster's first, and else for none.

        The key stays the same for as long as this site holds the study to its earlier answers.
        So a resumed run repeats them exactly, and no blinding ever covers two different answers.
        """
        hospital = self._hospital
        engagement = self.engagement
        if hospital.kit.name != engagement.sites[0]:
            return SharedKey(sealed={})
        label = json.dumps(["shared key", self._study, engagement.roster, engagement.fresh_starts])
        key = hmac.digest(hospital.store.secret, label.encode(), "sha256")
        private_key = bytes.fromhex(engagement.private_key)
        return SharedKey(
            sealed={
                site: secure_sum.seal(key, private_key, bytes.fromhex(public_key)).hex()
                for site, public_key in engagement.public_keys.items()
            }
        )

    def receive_shared_key(self, shared: SharedKey) -> None:
        """Unseal and store the key that the roster's first site dealt."""
        engagement = self.engagement
        if not engagement.keying:
            raise RefusedError(Refusal.STALE_KEYS, "The shared key came without a roster.")
        private_key = bytes.fromhex(engagement.private_key)
        dealer_key = bytes.fromhex(engagement.public_keys[engagement.sites[0]])
        try:
            sealed = bytes.fromhex(shared.sealed[self._hospital.kit.name])
            key = secure_sum.unseal(sealed, private_key, dealer_key)
        except KeyError, ValueError, InvalidTag:
            raise RefusedError(
                Refusal.BAD_KEYS, "The shared key was not sealed by the roster's first site."
            ) from None
        self.update(shared_key=key.hex())

    def finish(self, finish: Finish) -> None:
        """End the run: write the steward's results, and forget the run's keys and memory."""
        if finish.run != self.engagement.run:
            raise RefusedError(Refusal.STALE_KEYS, "The coordinator ended a run unknown here.")
        if self.engagement.phase == "running":
            if self._hospital.study.has_enough_cases(self._hospital.rows()):
                own_results.write(self._hospital, finish.run)
            self._hospital.forget()
            self.update(phase="finished", private_key="", keying="", shared_key="")

    def has_keys(self, keying: str) -> bool:
        """Whether the site has agreed those mask keys, with sites that it still trusts."""
        engagement = self.engagement
        has_agreed = bool(engagement.shared_key) and keying == engagement.keying
        return has_agreed and trust.still_admits(self._hospital, engagement.roster)

    def check_data(self) -> None:
        """Raise RefusedError if the rows are not those that the site joined the run with."""
        if self._hospital.rows().digest != self.engagement.data:
            raise RefusedError(
                Refusal.DATA_CHANGED,
                "The data file has changed since this site first answered for this study. "
                f"Restore it to go on. {_NEW_RUN}",
            )

    def record_patients(self) -> None:
        """Before a run's first answer, note whom it is about."""
        if not self.engagement.patients_recorded:
            # Another study may have been answered since this run's greeting.
            self._compare_patients().record()
            self.update(patients_recorded=True, has_begun=True)

    def masks(self) -> Masks:
        """This site's masks under the current keys."""
        engagement = self.engagement
        keys = tuple(engagement.public_keys.items())
        return _masks(self._hospital.kit.name, engagement.private_key, keys)

    def seal(self) -> Seal:
        """The seal on letters to and from the other party of a vertical study."""
        keys = {name: bytes.fromhex(key) for name, key in self.engagement.public_keys.items()}
        public_key = keys.pop(self._hospital.kit.name)
        return Seal(bytes.fromhex(self.engagement.private_key), public_key, *keys.values())

    def _declared_patients(self) -> int:
        """Count the training patients, rounded down. A private study sends no exact count."""
        hospital = self._hospital
        rows = hospital.rows()
        if hospital.study.noised or isinstance(hospital.study, VerticalStudy):
            return 0
        # A study of a saved model has no split, so there this counts every patient.
        patients = rows.count_patients(~rows.test)
        return patients - patients % _COUNT_STEP if patients >= hospital.policy.min_cell else 0

    def _require_same_sites(self, identities: dict[str, str]) -> None:
        """Refuse other sites than those with which this site has answered for the study."""
        engagement = self.engagement
        sites = sorted(identities)
        if sites != engagement.sites:
            change = f"the coordinator now lists {', '.join(sites)}"
        elif engagement.roster not in ("", roster_code(identities)):
            change = "not all of them have the same identity now"
        else:
            return
        message = (
            f"This site answered for this study together with {', '.join(engagement.sites)}, "
            f"but {change}. {_NEW_RUN}"
        )
        # The steward is told at once of all that they would have to agree to.
        try:
            trust.admit(self._hospital, identities)
        except RefusedError as distrust:
            message += f"\nAlso: {distrust}"
        raise RefusedError(Refusal.SITES_CHANGED, message)

    def _require_other_sites(self, others: list[Greeting]) -> None:
        """Refuse a run with too few other sites.

        A site with a handful of patients hides nobody's part of a sum, so it does not count.
        """
        policy = self._hospital.policy
        noised = self._hospital.study.noised
        counted = sum(noised or other.patients >= policy.min_cell for other in others)
        if counted < policy.min_other_sites:
            size = "" if noised else f" with at least {policy.min_cell} training patients"
            raise RefusedError(
                Refusal.POLICY,
                f"The run has {counted} other {'site' if counted == 1 else 'sites'}{size}, and "
                f"this site's policy.toml sets min_other_sites = {policy.min_other_sites}. With "
                "only one, that site could work out this site's part of every sum. Have the "
                "investigator add a site, or lower min_other_sites if you accept that.",
            )

    def _compare_patients(self) -> EarlierPatients:
        """Refuse patients who are nearly an earlier run's, unless the steward has agreed."""
        hospital = self._hospital
        earlier = EarlierPatients(
            hospital.store, hospital.study, hospital.rows(), hospital.policy.min_cell
        )
        if not hospital.new_run:
            earlier.require_distinct()
        return earlier

    def _verified_greetings(self, roster: Roster) -> dict[str, Greeting]:
        """Verify the roster's signatures, and return each site's greeting by its name."""
        kit = self._hospital.kit
        engagement = self.engagement
        hello = Hello(run=engagement.run, study=self._hospital.study.canonical)
        try:
            greetings = {
                name_of(greeting.verify(kit.authority, hello)): greeting
                for greeting in roster.greetings
            }
        except ValueError as error:
            raise RefusedError(Refusal.BAD_KEYS, f"A site's key was refused: {error}.") from None
        mask_key = secure_sum.public_key(bytes.fromhex(engagement.private_key)).hex()
        # Were it not checked, all sites could be shown one invented roster, and so one code.
        identity = Identity(self._hospital.store.secret).public_key
        listed = greetings.get(kit.name)
        is_listed = listed and (listed.mask_key, listed.identity) == (mask_key, identity)
        if not is_listed or len(greetings) != len(roster.greetings):
            raise RefusedError(Refusal.BAD_KEYS, "The roster lacks this site, or repeats one.")
        return greetings


_parsed = lru_cache(maxsize=secure_sum.MAX_SITES)(Engagement.model_validate_json)


@lru_cache(maxsize=secure_sum.MAX_SITES)
def _masks(site: str, private_key: str, public_keys: tuple[tuple[str, str], ...]) -> Masks:
    keys = {name: bytes.fromhex(key) for name, key in public_keys}
    return Masks(site, bytes.fromhex(private_key), keys)


def _differences(here: Any, there: Any, path: str = "") -> Iterator[str]:
    """Describe each setting in which the site's study and the coordinator's differ."""
    if isinstance(here, dict | None) and isinstance(there, dict | None) and (here or there):
        here = here or {}
        there = there or {}
        if here.keys() == there.keys() and list(here) != list(there):
            yield f"{path}: the same entries in another order"
        for key in {**here, **there}:
            yield from _differences(here.get(key), there.get(key), f"{path}.{key}".lstrip("."))
    elif json.dumps(here) != json.dumps(there):
        ours, theirs = ("not set" if side is None else json.dumps(side) for side in (here, there))
        yield f"{path}: {ours} here, {theirs} at the coordinator"
