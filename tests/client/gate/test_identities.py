"""A coordinator that has every kit still cannot pose as the other sites."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from bench import ADDRESS, Bench
from fedcohort import InputError
from fedcohort.authority import Authority
from fedcohort.simulating import simulated_sites
from fedcohort.simulating.site_data import read_parties
from fedcohort_client import briefing
from fedcohort_client.app import Responder
from fedcohort_client.policy import Policy
from fedcohort_client.state.store import Store
from fedcohort_core.protocol import envelope
from fedcohort_core.protocol.handshake import Greeting, Hello, Roster
from fedcohort_core.protocol.identity import Identity, read_code, roster_code
from fedcohort_core.protocol.refusals import Refusal
from fedcohort_strategies.prepare.requests.preparation import ValueCounts
from rogue import greetings, put, rekey
from synthetic import hospitals, parse, study

CODE = r"\d{5}(?:-\d{5}){5}"


@pytest.fixture
def bench():
    return Bench(study(), hospitals((300, 200, 200, 200)))


def impostor(bench, name):
    """The site as whoever made its kit can run it: with that kit, and another state folder."""
    return Responder(replace(bench.sites[name].hospital, store=Store.temporary(name.encode() * 32)))


def invent(bench, names):
    """Put impostors in those sites' places, and return the real ones."""
    real = dict(bench.sites)
    bench.sites.update({name: impostor(bench, name) for name in names})
    return real


def offer(bench, names):
    """The refusal with which site A meets a roster of those sites, or None."""
    return put(bench, Roster(greetings=greetings(bench, names)))


def code_of(bench, names):
    secrets = {name: bench.sites[name].hospital.store.secret for name in names}
    return roster_code({name: Identity(secret).public_key for name, secret in secrets.items()})


def told(bench):
    return str(bench.sites["A"].gate.refused)


def test_after_one_run_invented_sites_are_refused_by_name(bench):
    assert offer(bench, "ABC") is None
    invent(bench, "C")
    assert offer(bench, "ABC") is Refusal.UNCONFIRMED_ROSTER
    assert "C has another identity" in told(bench)
    assert "B has" not in told(bench)
    *_, entry = bench.sites["A"].hospital.store.entries()
    assert (entry.kind, entry.form) == ("UNCONFIRMED_ROSTER", "refused")


def test_a_new_site_needs_the_code_once_and_fewer_sites_need_none(bench):
    assert offer(bench, "ABC") is None
    assert offer(bench, "ABCD") is Refusal.UNCONFIRMED_ROSTER
    assert "D is new" in told(bench)
    bench.sites["A"].hospital.roster = re.search(CODE, told(bench))[0]
    assert offer(bench, "ABCD") is None
    bench.sites["A"].hospital.roster = None
    assert offer(bench, "ABCD") is None
    assert offer(bench, "ACD") is None


@pytest.mark.parametrize("place", ["policy", "command"])
def test_a_code_protects_even_the_first_run(bench, place):
    hospital, code = bench.sites["A"].hospital, code_of(bench, "ABC")
    if place == "policy":
        hospital.policy = Policy(roster=code.replace("-", " "))
    else:
        hospital.roster = code
    real = invent(bench, "BC")
    assert offer(bench, "ABC") is Refusal.UNCONFIRMED_ROSTER
    bench.sites.update(real)
    assert offer(bench, "ABC") is None


def test_the_command_line_cannot_overrule_the_policys_code(bench):
    hospital = bench.sites["A"].hospital
    hospital.policy = Policy(roster=code_of(bench, "ABC"))
    hospital.roster = code_of(bench, "ABD")
    assert offer(bench, "ABD") is Refusal.UNCONFIRMED_ROSTER


def test_a_policy_can_take_no_site_on_trust(bench):
    hospital = bench.sites["A"].hospital
    hospital.policy = Policy(trust_first_roster=False)
    assert offer(bench, "ABC") is Refusal.UNCONFIRMED_ROSTER
    hospital.roster = code_of(bench, "ABC")
    assert offer(bench, "ABC") is None
    hospital.roster = None
    assert offer(bench, "ABC") is None


def test_a_code_ends_the_trust_in_a_first_run_that_was_invented(bench):
    real = invent(bench, "BD")
    invented = dict(bench.sites)
    assert offer(bench, "ABD") is None
    bench.sites.update(real)
    bench.sites["A"].hospital.roster = code_of(bench, "ABC")
    assert offer(bench, "ABC") is None
    bench.sites["A"].hospital.roster = None
    bench.sites["D"] = invented["D"]
    assert offer(bench, "ACD") is Refusal.UNCONFIRMED_ROSTER


@pytest.mark.parametrize("demand", ["code", "no trust"])
def test_keys_agreed_with_impostors_are_void_once_the_steward_demands_more(bench, demand):
    code = code_of(bench, "ABCD")
    invent(bench, "BCD")
    rekey(bench)
    hospital = bench.sites["A"].hospital
    hospital.policy = Policy(roster=code) if demand == "code" else Policy(trust_first_roster=False)
    stage = next(stage for stage, kind in bench.grid.plan if kind == "ValueCounts")
    assert put(bench, ValueCounts(stage=stage)) is Refusal.STALE_KEYS


def test_impostors_are_not_dealt_the_key_that_the_real_sites_get(bench):
    first_site = bench.sites["A"].hospital
    real = invent(bench, "BCD")
    rekey(bench)
    stolen = first_site.store.fact(f"engagement {bench.study.digest}")
    bench.sites.update(real)
    first_site.roster = code_of(bench, "ABCD")
    rekey(bench)
    honest = first_site.store.fact(f"engagement {bench.study.digest}")
    keys = {re.search(r'"shared_key":"(\w{64})"', stored)[1] for stored in (stolen, honest)}
    assert len(keys) == 2


def test_a_real_identity_cannot_be_put_on_an_impostors_mask_key(bench):
    a, b, c = greetings(bench, "ABC")
    forged = c.model_copy(update={"mask_key": "1" * 64})
    signature = bench.sites["C"].hospital.kit.sign(forged.statement(bench.hello)).hex()
    forged = forged.model_copy(update={"signature": signature})
    assert put(bench, Roster(greetings=[a, b, forged])) is Refusal.BAD_KEYS
    assert "signature of its identity" in told(bench)


def test_sites_cannot_be_shown_one_code_by_inventing_their_own_identities_too(bench):
    a, b, c = greetings(bench, "ABC")
    kit = bench.sites["A"].hospital.kit
    forged = Greeting.sign(kit, Identity(b"forger"), bench.hello, bytes.fromhex(a.mask_key), 10)
    assert put(bench, Roster(greetings=[forged, b, c])) is Refusal.BAD_KEYS


def test_a_steward_can_agree_to_a_fourth_site_after_refusing_that_run(bench):
    bench.grid = bench.connect(list("ABC"))
    bench.driver.grid = bench.grid
    bench.scaling()
    bench.hello = Hello(run="1" * 16, study=bench.study.canonical)
    assert offer(bench, "ABCD") is Refusal.SITES_CHANGED
    assert "--new-run" in told(bench)
    hospital = bench.sites["A"].hospital
    hospital.new_run, hospital.roster = True, re.search(CODE, told(bench))[0]
    assert offer(bench, "ABCD") is None


def test_new_run_does_not_change_the_sites_of_a_run_that_has_begun(bench):
    bench.scaling()
    bench.sites["A"].hospital.new_run = True
    assert offer(bench, "ABC") is Refusal.SITES_CHANGED


def test_every_sites_audit_shows_the_same_code(bench):
    rekey(bench)
    for responder in bench.sites.values():
        summary = "\n".join(briefing.describe_audit(responder.hospital.store.entries()))
        assert re.findall(CODE, summary) == [code_of(bench, "ABCD")]


def test_a_code_depends_on_each_name_and_key_but_not_on_their_order():
    rosters = [{"A": "1", "B": "2"}, {"A": "2", "B": "1"}, {"A": "1", "C": "2"}, {"A": "1"}]
    assert len({roster_code(roster) for roster in rosters}) == 4
    assert roster_code({"B": "2", "A": "1"}) == roster_code(rosters[0])


def test_a_code_is_read_however_it_is_spaced_but_not_with_a_digit_missing(tmp_path):
    code = roster_code({"A": "1"})
    assert read_code(f" {code.replace('-', '')}\n") == read_code(code.replace("-", " ")) == code
    (tmp_path / "policy.toml").write_text(f'roster = "{code[:-1]}"')
    with pytest.raises(InputError, match=r"(?s)roster.*30 digits"):
        Policy.read(tmp_path / "policy.toml")


def test_the_relay_cannot_put_itself_between_two_parties_that_know_each_other():
    import vertical

    table, data = vertical.two_tables()
    parsed, authority = parse(table), Authority.new()
    kits = {name: authority.kit(name, "site", ADDRESS) for name in data}
    parties = {
        name: Responder(simulated_sites.hospital(parsed, kits[name], rows))
        for name, rows in read_parties(parsed, data).items()
    }
    relay = SimpleNamespace(sites=parties, hello=Hello(run="0" * 16, study=parsed.canonical))

    def clinic_takes_the_roster():
        (message,) = envelope.address(Roster(greetings=greetings(relay, data)), [2])
        return not parties["clinic"](message).has_error()

    assert clinic_takes_the_roster()
    invent(relay, ["lab"])
    assert not clinic_takes_the_roster()
    assert "lab has another identity" in str(parties["clinic"].gate.refused)
