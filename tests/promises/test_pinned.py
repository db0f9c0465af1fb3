"""The examples send and find what they did when they were pinned. See support/pins.py."""

import json

import pytest

import pins


@pytest.mark.parametrize("example", pins.STUDIES)
def test_an_examples_plan_is_unchanged(example):
    pinned = (pins.PINNED / f"{example}.plan.txt").read_text()
    assert pins.plan_of(example).splitlines() == pinned.splitlines()


@pytest.mark.parametrize("example", pins.WITH_RESULTS)
def test_an_examples_results_are_unchanged(example):
    """The tolerance is for a figure that another processor rounds the other way."""
    pinned = json.loads((pins.PINNED / f"{example}.results.json").read_text())
    expected = {
        path: pytest.approx(value, rel=2e-3, abs=2e-3) if isinstance(value, float) else value
        for path, value in pinned.items()
    }
    assert pins.results_of(example) == expected
