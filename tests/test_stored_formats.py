"""What users stored with a release must open in every later one. Add fixtures here, and never regenerate them."""

from pathlib import Path

import numpy as np
import pytest

from runsleuth.analysis import load
from runsleuth.env.bank import load_bank
from runsleuth.evidence.curve_features import restart_features
from runsleuth.evidence.features import features
from runsleuth.experiment.contest import evaluate_named
from runsleuth.experiment.loading import load_experiment

RUN, BANK = (Path(__file__).with_name("fixtures") / name for name in ("run-format-1", "bank-format-1"))


def test_a_format_1_run_loads_and_its_agent_plays_a_format_1_bank_as_it_did():
    frame = load(RUN)
    assert (len(frame), frame.env_steps.max(), frame.phase.iloc[-1]) == (10, 20750, "all")
    assert load_experiment(RUN / "experiment.yaml").model.hidden == [6]
    result = evaluate_named(str(RUN), "train", episodes=None, seed=0, overrides=[f"bank={BANK}"])
    assert (result["episodes"], result["episode_return"]) == (6, pytest.approx(0.58 / 6))


@pytest.mark.parametrize("location", [BANK, None], ids=["fixture", "shipped"])
def test_the_features_of_env_version_0_are_frozen(location):
    """If this fails, the change belongs in a version 1."""
    bank = load_bank(location)
    for index in range(0, len(bank), 1 + len(bank) // 100):
        case = bank.case(index)
        curves, restarted = case["evidence"]["curves"], case["outcomes"][bank.fixes[0]]["curves"]
        stored = [*bank.features[index], *bank.restart_features[index, 0]]
        computed = [*features(case["evidence"]).values(), *restart_features(restarted, curves).values()]
        np.testing.assert_allclose(computed, stored, atol=1e-6)
