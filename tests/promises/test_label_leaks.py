"""What the partner and the coordinator receive in a vertical study."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import synthetic
import vertical
from fedcohort_client.app import Responder
from fedcohort_client.policy import Policy
from fedcohort_client.state import ledger
from fedcohort_core import arrays
from fedcohort_core.protocol import envelope
from fedcohort_core.protocol.refusals import RefusedError
from fedcohort_strategies.designs.vertical import assessment, parts
from fedcohort_strategies.designs.vertical.encryption import products
from fedcohort_strategies.designs.vertical.methods import CountOverlap
from fedcohort_strategies.designs.vertical.requests import Overlap
from fedcohort_strategies.designs.vertical.training import holder as holding
from fedcohort_strategies.designs.vertical.training.layer import PartnerLayer
from fedcohort_strategies.designs.vertical.training.schedule import Schedule


def attacks(gradients, labels):
    """The norm and direction tests of Li et al. (2022), as a mean AUROC over the batches."""
    batch_aurocs = []
    for batch_gradients, truth in zip(gradients, labels, strict=True):
        norm, known = np.linalg.norm(batch_gradients, axis=1), truth.argmax()
        others = np.arange(len(batch_gradients)) != known
        if 0 < truth[others].sum() < others.sum():
            scores = norm, batch_gradients @ batch_gradients[known] / norm
            batch_aurocs.append([roc_auc_score(truth[others], score[others]) for score in scores])
    assert len(batch_aurocs) >= 6
    return np.mean(batch_aurocs, axis=0)


def opened(key, letter, shape, components):
    """The holder's step, [replicate, slot, unit], if the partner's key can read it."""
    step = arrays.under("step", letter)
    if isinstance(key, products.Clear):
        return step["right"]
    vectors = products._unpacked(key._context, step)
    if not key._context.has_secret_key():
        with pytest.raises(ValueError, match="secret"):
            vectors[0].decrypt()
        return None
    replicates, slots, units = shape
    tiling = products.Tiling.best(components, slots, replicates * units)
    tiles = np.reshape(
        [vector.decrypt() for vector in vectors], (-1, tiling.rows, replicates, units)
    )
    return tiles[:slots, 0].transpose(1, 0, 2)


def watched(table, data, monkeypatch):
    """For each step: the saved member's gradients if the partner can read any, and its labels."""
    holder, partner = vertical.parties(table, data)
    model, read, backward = holder.study.models["m"], [], PartnerLayer.backward

    def spy(self, components, *given, **options):
        while not self._line.inbox:
            yield
        replicates, slots, count = components.shape
        step = opened(self._key, self._line.inbox[0], (replicates, slots, model.width), count)
        feedback = yield from backward(self, components, *given, **options)
        read.append(step if feedback is None else feedback)
        return feedback

    with monkeypatch.context() as patch:
        patch.setattr(PartnerLayer, "backward", spy)
        vertical.talk(holder, partner)
    key = holder.memory["common"]["key"]
    plan = Schedule.of(model, [0] if model.train_encoder else [1, 0], holder.memory["drawn"])
    outcome = holder.rows.outcome[key >= 0][key[key >= 0].argsort()]
    keys = [batch[-1][batch[-1] >= 0] for e in range(plan.epochs) for batch in plan.batches(e)]
    gradients = [
        None if step is None else step[-1, : len(batch_keys)]
        for step, batch_keys in zip(read[-len(keys) :], keys, strict=True)
    ]
    return gradients, [outcome[batch_keys] for batch_keys in keys]


def without_encryption(monkeypatch):
    monkeypatch.setattr(parts, "SecretKey", products.Clear)
    monkeypatch.setattr(parts, "PublicKey", lambda _: products.Clear())


def with_the_secret_key_sent(monkeypatch):
    def whole_key(self):
        data = self._context.serialize(save_secret_key=True, save_galois_keys=False)
        return {"key": np.frombuffer(data, np.uint8)}

    monkeypatch.setattr(products.SecretKey, "public", whole_key)


def test_by_default_the_partner_can_read_no_gradient_to_attack(scans, monkeypatch):
    gradients, _ = watched(*vertical.with_scans(scans, epochs=5), monkeypatch)
    assert len(gradients) >= 6
    assert all(batch_gradients is None for batch_gradients in gradients)


@pytest.mark.parametrize("weaken", [without_encryption, with_the_secret_key_sent])
def test_the_known_attacks_succeed_on_the_same_letters_once_readable(scans, monkeypatch, weaken):
    weaken(monkeypatch)
    areas = attacks(*watched(*vertical.with_scans(scans, epochs=5), monkeypatch))
    print("norm and direction,", weaken.__name__, areas)
    assert (areas > [0.65, 0.95]).all()


def test_the_known_attacks_succeed_end_to_end(scans, monkeypatch):
    study = vertical.with_scans(scans, train_encoder=True, epochs=5)
    areas = attacks(*watched(*study, monkeypatch))
    print("norm and direction, end to end", areas)
    assert (areas > [0.65, 0.95]).all()


def test_other_labels_change_nothing_that_the_partner_can_read():
    table, data = vertical.two_tables(epochs=8)
    views = []
    for died in (data["clinic"].died, np.arange(150) % 9 == 0):
        holder, partner = vertical.parties(
            table, data | {"clinic": data["clinic"].assign(died=died)}
        )
        letters = list(map(arrays.from_bytes, vertical.talk(holder, partner)))
        readable = {
            f"{at} {name}": array.tolist() if array.size < 10**5 else "a ciphertext or a key"
            for at, letter in enumerate(letters)
            for name, array in letter.items()
            if not name.endswith(("blinded", "matches"))
        }
        views.append((readable, arrays.to_bytes(parts.share(partner, "m").tensors)))
    assert views[0] == views[1]


def test_the_coordinator_reads_no_letter_and_cannot_alter_one(monkeypatch):
    table, data = vertical.two_tables(epochs=1)
    table["validation"]["compare"] = []
    bodies, respond = [], Responder.__call__

    def overhear(self, message):
        bodies.append(envelope.body_of(reply := respond(self, message)))
        return reply

    monkeypatch.setattr(Responder, "__call__", overhear)
    synthetic.run(table, data)
    assert sum(map(len, bodies)) > 10**6
    for word in (b"blinded", b'"0/roles"', b'"0/share"', b"P001P002"):
        assert not any(word in body for body in bodies)

    def alter(self, message):
        body = envelope.body_of(reply := respond(self, message))
        if b'"letter"' not in body[:200]:
            return reply
        reply_arrays = arrays.from_bytes(body)
        return envelope.reply(
            message, arrays.to_bytes(reply_arrays | {"letter": reply_arrays["letter"][:-1]})
        )

    monkeypatch.setattr(
        Responder,
        "__call__",
        lambda s, m: (alter if s.hospital.kit.name == "clinic" else respond)(s, m),
    )
    with pytest.raises(RefusedError, match="Site lab refused"):
        synthetic.run(table, data)


def test_end_to_end_needs_privacy_or_the_holders_consent(scans):
    table, _ = vertical.with_scans(scans, train_encoder=True)
    bare, private = synthetic.parse(table), synthetic.parse(table | {"privacy": {"epsilon": 2}})
    with pytest.raises(RefusedError, match="allow_label_gradients"):
        Policy().require(bare, "clinic")
    with pytest.raises(RefusedError, match="no privacy covers its features"):
        Policy(require_privacy=True).require(private, "imaging")
    with pytest.raises(RefusedError, match="at most 10"):
        Policy().require(synthetic.parse(table | {"privacy": {"epsilon": 50}}), "clinic")
    Policy().require(bare, "imaging")
    Policy().require(private, "clinic")
    Policy(allow_label_gradients=True).require(bare, "clinic")


def test_randomised_response_has_its_epsilon_and_is_charged_to_the_holder(monkeypatch):
    table, data = vertical.two_tables(20_000)
    holder, _ = vertical.parties(table | {"privacy": {"epsilon": 1}}, data)
    told, true = holding.randomised(holder), holder.rows.outcome
    assert np.log(told[true == 1].mean() / told[true == 0].mean()) == pytest.approx(1, abs=0.05)
    charged, charge = [], ledger.charge
    monkeypatch.setattr(ledger, "charge", lambda *given: charged.append(charge(*given)))
    table, data = vertical.two_tables(400, repeats=1)
    plain, noisy = (
        synthetic.run(table | p, data).results for p in ({}, {"privacy": {"epsilon": 0.01}})
    )
    assert len(charged) == 1
    assert synthetic.metric(noisy) < 0.62 < 0.7 < synthetic.metric(plain)


def test_all_repeats_together_show_the_holder_no_more_components(monkeypatch):
    seen, forward = [], PartnerLayer.forward
    monkeypatch.setattr(PartnerLayer, "forward", lambda s, h: seen.append(h) or forward(s, h))
    holder, partner = vertical.parties(*vertical.two_tables(repeats=5, components=1, epochs=1))
    vertical.talk(holder, partner)
    values = np.unique(
        np.concatenate([batch_components.ravel() for batch_components in seen]).round(9)
    )
    assert len(values) <= len(partner.rows) + 1


@pytest.mark.parametrize(
    ("patients", "repeated", "shown"), [(151, 0, 151), (151, 1, 151), (151, 2, 155), (151, 6, 155)]
)
def test_rows_less_patients_give_no_count_of_repeated_rows(patients, repeated, shown):
    table, data = vertical.two_tables(rows=patients, epochs=1)
    data["lab"] = data["lab"].iloc[[*range(patients), *range(repeated)]]
    holder, partner = vertical.parties(table, data)
    vertical.talk(holder, partner)
    stage = CountOverlap(partner.study).stage
    sent = assessment.answer(Overlap(stage=stage.name), stage, partner)
    assert (sent["patients"][0], sent["rows"][0]) == (patients, shown)
