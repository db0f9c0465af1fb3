"""A site hides its part of each sum among at least two other sites of some size."""

import numpy as np
import pytest

import synthetic
from bench import Bench
from fedcohort_client.policy import Policy
from fedcohort_core.protocol import envelope
from fedcohort_core.protocol.handshake import Greeting, Roster
from fedcohort_core.protocol.refusals import Refusal
from private_studies import secret
from synthetic import hospitals, study


def ask(bench, site, question):
    (message,) = envelope.address(question, [2])
    return bench.sites[site](message)


def greetings(bench):
    replies = (ask(bench, site, bench.hello) for site in bench.sites)
    return [Greeting.model_validate_json(envelope.body_of(reply)) for reply in replies]


def refusal(bench, policy, alter=lambda greeting: greeting):
    """That with which site A meets the roster of all sites, if any."""
    bench.sites["A"].hospital.policy = policy
    reply = ask(bench, "A", Roster(greetings=list(map(alter, greetings(bench)))))
    return Refusal(reply.error.code) if reply.has_error() else None


def test_one_other_site_reads_a_lone_patients_row_unless_the_policy_is_a_new_kits():
    sites = hospitals((1, 300))
    scaling = Bench(study(), sites).scaling()
    total = scaling.mean[0, :2] * scaling.classes[0].sum()
    others_part, row = (sites[site][["age", "lab"]].sum() for site in "BA")
    np.testing.assert_allclose(total - others_part, row, atol=1e-3)
    assert refusal(Bench(study(), sites), Policy()) is Refusal.POLICY


@pytest.mark.parametrize(
    ("sizes", "policy", "expected"),
    [
        ((50, 50), Policy(min_other_sites=1), None),
        ((50, 50, 10), Policy(), None),
        ((50, 50, 9), Policy(), Refusal.POLICY),
        ((50, 50, 9, 9), Policy(), Refusal.POLICY),
        ((50, 50, 19), Policy(min_cell=20), Refusal.POLICY),
    ],
)
def test_only_other_sites_with_this_sites_min_cell_count(sizes, policy, expected):
    assert refusal(Bench(study(), hospitals(sizes)), policy) is expected


def test_a_site_declares_its_training_patients_rounded_down():
    sites = synthetic.with_split(hospitals((50, 14)))
    assert [greeting.patients for greeting in greetings(Bench(study(), sites))] == [50, 10]
    split = Bench(study(split=synthetic.FIXED), sites)
    assert [greeting.patients for greeting in greetings(split)] == [30, 0]


def test_the_coordinator_cannot_raise_a_sites_count():
    def raised(greeting):
        return greeting.model_copy(update={"patients": 50})

    assert refusal(Bench(study(), hospitals((50, 50, 3))), Policy(), raised) is Refusal.BAD_KEYS


def test_a_private_study_sends_no_count_and_every_site_counts():
    bench = Bench(secret(), hospitals((50, 50, 3)))
    assert [greeting.patients for greeting in greetings(bench)] == [0, 0, 0]
    assert refusal(bench, Policy()) is None
    assert refusal(Bench(secret(), hospitals((50, 50))), Policy()) is Refusal.POLICY
