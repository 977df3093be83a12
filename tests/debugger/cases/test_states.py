"""The workloads and faults of a format 2 bank, on real training."""

from dataclasses import replace

import pytest
import torch

from recipes import recipe_of
from runsleuth.debugger import catalog
from runsleuth.debugger.bank.storage import load_state_bank
from runsleuth.debugger.cases import builder, states
from runsleuth.debugger.cases.faults import V1_FAULTS
from runsleuth.debugger.cases.fixes import FIXES, V1_FIXES
from runsleuth.debugger.cases.models import Network
from runsleuth.debugger.cases.pipeline import prepare
from runsleuth.debugger.cases.recipe import Recipe
from runsleuth.debugger.cases.run_cache import RunCache
from runsleuth.debugger.cases.token_bodies import TOKEN_BODIES
from runsleuth.debugger.cases.training import pretrain
from runsleuth.debugger.cases.verdict import is_broken, is_sound
from runsleuth.debugger.evidence.features import features
from runsleuth.errors import InputError

DIGITS = Recipe("digits", "mlp", seed=2, steps=40, lr=1e-2, depth=2)
TEXT = Recipe("chain", "cnn", seed=2, steps=40, lr=2e-2, batch_size=16)
# Each new fault, with a workload that it harms, its fix, and the feature that shows it.
SIGNS = {
    "bad_initialization": (replace(DIGITS, seed=5), "reinitialize_weights", "weights/identical_share"),
    "class_imbalance": (DIGITS, "balance_classes", "data/commonest_label"),
    "preprocessing_mismatch": (
        replace(DIGITS, seed=1),
        "patch_data_loader:match_preprocessing",
        "data/validation_shift",
    ),
    "wrong_loss_input": (replace(DIGITS, loss="two_step"), "fix_code:wrong_loss_input", "code/wrong_loss_input"),
    "rows_mixed": (DIGITS, "fix_code:rows_mixed", "modes/rows_mix"),
    "missing_causal_mask": (TEXT, "fix_code:missing_causal_mask", "modes/looks_ahead"),
    "wrong_label_shift": (TEXT, "fix_code:wrong_label_shift", "data/targets_not_next"),
    "padding_in_loss": (replace(TEXT, stop_chance=0.6, steps=16), "fix_code:padding_in_loss", "data/padding_share"),
    "frozen_parameters": (replace(DIGITS, adapter_rank=8), "fix_code:frozen_parameters", "weights/frozen_at_zero"),
    "unstable_operation": (DIGITS, "fix_code:unstable_operation", "gradients/nonfinite_from_operation"),
}


def test_the_definitions_match_the_catalog():
    assert tuple(V1_FIXES) == catalog.V1_FIXES
    assert [fault.name for fault in V1_FAULTS] == [*catalog.V1_CAUSES, *catalog.V1_CODE_BUGS]
    assert set().union(*states.UNSEEN_PAIRS) <= {fault.name for fault in states.known_faults()}


@pytest.mark.slow
@pytest.mark.parametrize("fault", V1_FAULTS, ids=lambda fault: fault.name)
def test_a_new_fault_does_harm_shows_in_the_evidence_and_is_undone_by_its_fix(fault):
    twin, fix, feature = SIGNS[fault.name]
    faulty = fault.inject(twin, 1.0)
    run_cache = RunCache()
    assert run_cache.skill(twin).clean > 0.3
    assert is_broken(run_cache.skill(faulty), run_cache.skill(twin))
    assert V1_FIXES[fix](faulty) == twin
    assert features(run_cache.evidence(twin))[feature] < 0.5 < 1.5 < features(run_cache.evidence(faulty))[feature]


@pytest.mark.parametrize("architecture", TOKEN_BODIES)
@pytest.mark.parametrize("bug", [None, "missing_causal_mask"])
def test_a_next_token_model_sees_later_tokens_only_with_the_bug(architecture, bug):
    recipe = replace(TEXT, architecture=architecture, bug=bug)
    tokens = prepare(recipe).train.inputs[:8]
    model = Network(recipe, tokens.shape[1:], outputs=12)
    changed = torch.cat([tokens[:, :5], tokens[:, 5:] % 11 + 1], dim=1)
    assert torch.allclose(model(tokens)[:, :5], model(changed)[:, :5], atol=1e-6) == (bug is None)


def test_a_model_that_sees_its_answer_is_judged_as_it_would_generate():
    skill = RunCache().skill(replace(TEXT, bug="missing_causal_mask"))
    assert skill.reported > 0.95 > 0.85 > skill.clean


def test_adapters_start_from_the_pretrained_model_and_only_they_and_the_head_learn():
    recipe = replace(DIGITS, adapter_rank=4)
    weights = pretrain(recipe)
    rows = prepare(recipe).clean.inputs
    base = Network(DIGITS, rows.shape[1:], outputs=10)
    base.load_state_dict(weights)
    adapted = Network(recipe, rows.shape[1:], outputs=10, pretrained=weights)
    assert torch.equal(adapted(rows), base(rows))
    assert all(("lora" in name or "head" in name) == value.requires_grad for name, value in adapted.named_parameters())


@pytest.mark.slow
def test_the_shipped_banks_numbers_come_back_when_a_state_and_its_fix_are_trained_again(state_bank):
    for task in ("classification", "next_token", "reconstruction"):
        cases = (state_bank.case(index) for index in range(len(state_bank)))
        case = next(
            case
            for case in cases
            if (case["task"], case["faults"], case["oddity"]) == (task, ["lr_too_low"], None)
            and not case["recipe"]["dropout"]  # Its masks differ between versions of torch.
        )
        recipe = recipe_of(case)
        run_cache = RunCache()
        assert run_cache.skill(recipe).clean == pytest.approx(case["skill"], abs=0.05)
        assert run_cache.run(recipe).curves["train_loss"] == pytest.approx(
            case["evidence"]["curves"]["train_loss"], rel=0.02, abs=0.01
        )
        cure, outcome = next((name, outcome) for name, outcome in case["outcomes"].items() if outcome["recovered"])
        assert run_cache.skill(FIXES[cure](recipe)).clean == pytest.approx(outcome["skill"], abs=0.05)


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_a_built_workload_has_eight_states_of_which_only_the_twin_is_sound(tmp_path):
    build = builder.BankBuild(tmp_path, cases=8, seed=3, bank_format=2)
    assert list(build.measure()) == list(range(8))
    assert builder.BankBuild(tmp_path, cases=16, seed=3, bank_format=2).missing() == list(range(8, 16))
    with pytest.raises(InputError, match="has format 2, not 1"):
        builder.BankBuild(tmp_path, cases=8, seed=3)
    build.finish()

    bank = load_state_bank(tmp_path)
    assert bank.fault_count.tolist() == [0, 1, 1, 1, 2, 2, 2, 3]
    run_cache = RunCache()
    skills = [run_cache.skill(recipe_of(bank.case(index))) for index in range(4)]
    assert [is_sound(skill, skills[0]) for skill in skills] == [True, False, False, False]


def test_cases_that_fill_no_whole_workload_are_refused(tmp_path):
    with pytest.raises(InputError, match="makes 8 cases, so --cases cannot be 100"):
        builder.BankBuild(tmp_path, cases=100, seed=0, bank_format=2)


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_a_built_pair_joins_the_shipped_bank_as_a_twin_and_one_fault(tmp_path, state_bank):
    build = builder.BankBuild(tmp_path, cases=2, seed=0, bank_format=2, pairs=True)
    with pytest.raises(InputError, match="has pairs True, not False"):
        builder.BankBuild(tmp_path, cases=8, seed=0, bank_format=2)
    assert len(list(build.measure())) == 2
    build.finish()
    assert load_state_bank(extra_cases=tmp_path).answers == [*state_bank.answers, "healthy", "lr_too_high"]
