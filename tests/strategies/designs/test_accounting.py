import pytest

import synthetic
from fedcohort_core.protocol.plan import plan
from private_studies import DP_SGD, NOISY_UPDATES, conducted, secret
from synthetic import hospitals, run


def independent_epsilon(history, delta, about):
    dp_accounting = pytest.importorskip("dp_accounting", reason="it has no build for Python 3.15")
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=about / 2000)
    for multiplier, rate, steps in history:
        event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier))
        accountant.compose(event, steps)
    return accountant.get_epsilon(delta)


@pytest.mark.parametrize("epsilon", [0.01, 1, 8])
def test_the_noise_that_the_gate_adds_spends_the_reported_epsilon(epsilon):
    bench, findings = conducted(
        secret({"m": synthetic.LOGISTIC, "avg": NOISY_UPDATES}, epsilon), hospitals()
    )
    reported = findings.results.to_json()["privacy"]["sites"]["A"]
    assert 0.999 * epsilon < reported["epsilon"] <= epsilon
    noisy = [release for release in plan(bench.study).values() if release.size]
    for unseen in ({"private_evaluation"}, {"training", "private_centring"}):
        history = [
            (release.noise / release.request.sensitivity(bench.study), 1, release.times)
            for release in noisy
            if release.stage.kind not in unseen
        ]
        recomputed_epsilon = independent_epsilon(history, 1e-5, epsilon)
        assert recomputed_epsilon == pytest.approx(reported["epsilon"], rel=0.005)


@pytest.mark.parametrize("batch", [1, 32, 100_000])
def test_sampled_steps_are_accounted_even_if_batches_are_empty_or_whole(batch):
    table = secret({"sgd": DP_SGD | {"batch_size": batch}, "m": synthetic.LOGISTIC})
    results = run(table, hospitals((200, 3))).results
    for spent in results["privacy"]["sites"].values():
        count, *rest = (tuple(entry.values()) for entry in spent["history"])
        recomputed = independent_epsilon([count], 0.04e-5, 0.04) + independent_epsilon(
            rest, 0.96e-5, 1
        )
        assert spent["epsilon"] - 0.035 < recomputed <= spent["epsilon"] + 1e-3
        assert 0.97 < spent["epsilon"] <= 1
    assert (results["privacy"]["sites"]["A"]["history"][-1]["rate"] == 1) == (batch > 200)
