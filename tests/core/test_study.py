import json
from contextlib import suppress

import pytest

import synthetic
from bench import Bench
from fedcohort import InputError, examples
from fedcohort_strategies.models.mlp.model import Mlp
from fedcohort_strategies.studies import study_from_toml
from synthetic import number

HEART = examples.HEART_STUDY.read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("repeats =", "repeets =", 'validation: unknown key "repeets". Did you mean "repeats"?'),
        ("[validation]", "[validaton]", 'Did you mean "validation"?'),
        ("range = [18, 110]", "rnage = [18, 110]", 'features.age: unknown key "rnage"'),
        (", range = [18, 110]", "", 'features.age: the key "range" is missing'),
        ("[18, 110]", "[110, 18]", "range must be [lowest, highest]"),
        ('"mlp"', '"forest"', "models.mlp: type is 'forest'"),
        ("negative = [0]", "negative = [0, 1]", "listed twice"),
        ('"Female", "Male"', '"Male", "male"', "listed twice"),
        ("repeats = 20", "repeats = 1000000", "validation.repeats"),
        ("repeats = 20", 'repeats = "20"', "validation.repeats"),
        ('type = "logistic"', 'type = "logistic"\nbatch_size = 8', "has no batch_size"),
        ("[models.mlp]", '[models."../up"]', "becomes a folder"),
        ('type = "mlp"', 'type = "mlp"\nhidden = [90000, 90000]', "the limit is"),
        ("age =", "num =", 'the column "num" is used twice'),
        ("repeats = 20", 'split = { column = "s", test = [1] }', "remove test_fraction"),
        ('name = "heart-disease"', "name = heart", "not valid TOML"),
        ('name = "heart-disease"', "name = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:24],
)
def test_a_wrong_study_is_refused_with_the_cause(old, new, message):
    assert old in HEART
    with pytest.raises(InputError) as error:
        study_from_toml(HEART.replace(old, new, 1), "study.toml")
    assert message in str(error.value)


def test_the_digest_follows_meaning_not_layout():
    digest = study_from_toml(HEART, "a").digest
    assert study_from_toml(HEART + "\nseed = 0  # restated", "b").digest == digest
    assert study_from_toml(HEART + "\nseed = 1", "c").digest != digest


def test_terms_skip_each_reference_level():
    study = synthetic.parse(synthetic.study(features={"x": number()}))
    assert study.encoding.terms == ["age", "lab", "ward=surgical", "ward=icu", "x"]


@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "scaffold", "fedma"])
def test_studies_with_one_digest_train_one_model(strategy):
    """Each default is restated in turn. Where that changes the training, so must the digest."""
    model = {"type": "mlp", "hidden": [3], "strategy": strategy, "rounds": 1}

    def trained(settings):
        bench = Bench(
            synthetic.study({"m": settings}, repeats=1), synthetic.hospitals((60, 50, 40))
        )
        assert (
            type(bench.study).from_canonical(json.loads(bench.study.canonical), "a").digest
            == bench.study.digest
        )
        return bench.study.digest, bench.train()[1].tobytes()

    digest, weights = trained(model)
    defaults = Mlp(type="mlp").model_dump(exclude_none=True)
    for key in sorted(defaults.keys() - model.keys()):
        with suppress(InputError):
            restated_digest, restated_weights = trained(model | {key: defaults[key]})
            assert (restated_digest == digest) == (restated_weights == weights), key
