"""`TrainingDebugger-v0` must stay as it was released. If a test here fails, the change belongs in a `-v1`.

The first release wrote both files in `fixtures/env-v0`. Never regenerate them. `cases.parquet` holds cases of every
fault from the shipped bank, and two whose evidence was edited to show what no real case does. `expected.json` holds
that release's names, its features of those cases, and a few of its episodes on them.
"""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from commands import DEBUGGER
from runsleuth.debugger.bank.storage import load_bank
from runsleuth.debugger.evidence.curve_features import restart_features
from runsleuth.debugger.evidence.features import SECTIONS, features, gradients_are_normal

FIXTURE = Path(__file__).parents[2] / "fixtures" / "env-v0"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


def assert_features_are_as_released():
    bank = load_bank(FIXTURE)
    assert len(bank) == len(EXPECTED["runs"])
    for index, expected in enumerate(EXPECTED["runs"]):
        case = bank.case(index)
        evidence = case["evidence"]
        restart_curves = case["outcomes"][expected["fix"]]["curves"]
        assert_close(list(features(evidence).values()), expected["features"])
        assert_close(list(restart_features(restart_curves, evidence["curves"]).values()), expected["restart_features"])
        assert gradients_are_normal(evidence["gradients"]) == expected["gradients_normal"]


def assert_observation(actual, expected):
    assert actual["action_mask"].tolist() == expected["action_mask"]
    assert_close(actual["observations"], expected["observations"])


def test_actions_and_features_keep_their_names_and_their_order():
    env = gymnasium.make(DEBUGGER).unwrapped
    assert env.action_names == EXPECTED["action_names"]
    assert env.feature_names == EXPECTED["feature_names"]


def test_raw_evidence_gives_the_released_features():
    assert_features_are_as_released()


def test_rescaling_any_one_feature_is_noticed(monkeypatch):
    bank = load_bank(FIXTURE)
    for name in bank.feature_names:
        section, _, feature = name.partition("/")

        def rescaled(evidence, original=SECTIONS[section], feature=feature):
            values = original(evidence)
            return values | {feature: 0.99 * values[feature]}

        with monkeypatch.context() as patch:
            patch.setitem(SECTIONS, section, rescaled)
            with pytest.raises(AssertionError, match="Not equal to tolerance"):
                assert_features_are_as_released()


@pytest.mark.parametrize("episode", EXPECTED["episodes"].values(), ids=EXPECTED["episodes"])
def test_an_episode_gives_the_released_observations_and_rewards(episode):
    env = gymnasium.make(DEBUGGER, bank=FIXTURE, **episode["settings"]).unwrapped
    observation, _ = env.reset(**episode["reset"])
    assert_observation(observation, episode["first_observation"])
    for expected in episode["steps"]:
        observation, reward, terminated, truncated, info = env.step(env.action_names.index(expected["action"]))
        assert_observation(observation, expected["observation"])
        assert reward == pytest.approx(expected["reward"])
        assert (terminated, truncated, info) == (expected["terminated"], expected["truncated"], expected["info"])
