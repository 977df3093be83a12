"""What v1 offers for training only: extra cases, answers for a critic, and the tutor."""

import dataclasses

import gymnasium
import numpy as np
import pytest

from commands import DEBUGGER, DEBUGGER_V1
from runsleuth.agents.evaluation import evaluate
from runsleuth.debugger.bank.banks import ABSENT
from runsleuth.debugger.bank.storage import PREBUILT, SHIPPED_PAIRS, load_state_bank
from runsleuth.debugger.cases.workloads import split_of
from runsleuth.debugger.env.layout import Kind
from runsleuth.errors import InputError
from runsleuth.experiment import build_config


def test_the_shipped_data_stays_under_25_megabytes():
    assert sum(path.stat().st_size for path in PREBUILT.parents[1].rglob("*") if path.suffix != ".pyc") < 25e6


@pytest.mark.parametrize("vectorization", ["auto", "sync"])
def test_no_policy_sees_the_answers_though_the_file_does_not_hide_them(tmp_path, vectorization):
    file = tmp_path / "shown.yaml"
    env = f"id: '{DEBUGGER_V1}', vectorization: {vectorization}, config: {{show_answers: true}}"
    file.write_text(f"env: {{{env}}}\nstop: {{iterations: 1}}\n")
    assert build_config(file).model_config["critic_only"] == ["answers"]


def test_each_extra_case_is_of_a_training_setting_and_its_repair_leads_to_its_own_twin(state_bank):
    bank = load_state_bank(extra_cases=True)
    extra = bank.table.slice(len(state_bank)).select(["dataset", "architecture"]).to_pylist()
    assert len(extra) >= 300
    assert {split_of(**setting) for setting in extra} == {"train"}
    cases, causes = np.nonzero(bank.repairs != ABSENT)
    repaired = bank.repairs[cases, causes]
    assert (bank.workload[repaired] == bank.workload[cases]).all()
    assert (bank.fault_count[repaired] == bank.fault_count[cases] - 1).all()
    assert bank.sha256 != state_bank.sha256


@pytest.mark.parametrize("split", ["validation", "test", "unseen"])
def test_the_aids_leave_the_held_out_cases_and_what_the_policy_sees_as_they_are(split):
    plain = gymnasium.make(DEBUGGER_V1, split=split).unwrapped
    aided = gymnasium.make(DEBUGGER_V1, split=split, extra_cases=True, show_answers=True).unwrapped
    assert np.array_equal(plain.sessions.pool, aided.sessions.pool)
    for case in range(20):
        usual, shown = (env.reset(options={"case": case})[0] for env in (plain, aided))
        assert shown in aided.observation_space
        assert np.array_equal(shown["observations"]["features"], usual["observations"])
        *right, faults, recovered = shown["observations"]["answers"]
        assert set(np.compress(right, aided.sessions.bank.causes)) == set(plain.case()["repairs"] or ["healthy"])
        assert (faults, recovered) == (len(plain.case()["faults"]), 0)
    scores = [evaluate(env.offer_evaluation().baselines["rules"], env, 10) for env in (plain, aided)]
    assert scores[0] == scores[1]


def test_aids_that_cannot_be_honoured_are_refused(state_bank):
    for settings, message in [
        ({"extra_cases": state_bank.path, "bank": SHIPPED_PAIRS}, "only training workloads"),
        ({"extra_cases": True, "bank": SHIPPED_PAIRS}, "only training workloads"),
        ({"extra_cases": 0}, "must be true, false or the folder"),
        ({"show_answers": "no"}, "must be true or false"),
    ]:
        with pytest.raises(InputError, match=message):
            gymnasium.make(DEBUGGER_V1, **settings)
    with pytest.raises(InputError, match="different causes or fixes"):
        dataclasses.replace(state_bank, fixes=state_bank.fixes[::-1]).extended(load_state_bank(SHIPPED_PAIRS))
    with pytest.raises(InputError, match="only be given when TrainingDebugger-v1 is made"):
        gymnasium.make(DEBUGGER, extra_cases=True)
    with pytest.raises(InputError, match="only be given when TrainingDebugger-v1 is made"):
        gymnasium.make_vec(DEBUGGER_V1, 2).set_phase(show_answers=True)


def test_the_tutor_solves_every_episode_from_wherever_a_student_has_got_to():
    envs = gymnasium.make_vec(DEBUGGER_V1, 500, extra_cases=True, max_steps=40)
    tutor = envs.offer_evaluation().baselines["tutor"]
    observations, _ = envs.reset(seed=0)
    rng = np.random.default_rng(0)
    goes_on = envs.sessions.layout.kind != Kind.DIAGNOSE
    for _ in range(4):
        observations, *_ = envs.step(
            (rng.random((500, len(goes_on))) * observations["action_mask"] * goes_on).argmax(1)
        )
    playing = np.ones(500, bool)
    while playing.any():
        actions = tutor.act_batch(observations)
        assert observations["action_mask"][np.arange(500), actions].all()
        observations, _, terminated, truncated, info = envs.step(actions)
        ended = playing & (terminated | truncated)
        assert not ended.any() or info["is_success"][ended].all()
        playing &= ~ended


def test_the_tutor_looks_at_a_lone_fault_and_cures_it_before_it_names_it():
    env = gymnasium.make(DEBUGGER_V1, inspections=1, restarts=1).unwrapped
    tutor = env.offer_evaluation().baselines["tutor"]
    env.reset(options={"case": env.sessions.answers[env.sessions.pool].tolist().index("label_mismatch")})
    for _ in range(5):
        env.step(tutor.act(None))
    assert [entry.action for entry in env.log] == [
        "inspect_data_batch",
        "patch_data_loader:realign_labels",
        "restart_run",
        "mark_diagnosed:label_mismatch",
        "mark_diagnosed:healthy",
    ]
