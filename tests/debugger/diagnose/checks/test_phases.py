"""Tests runs with several phases, and the loads that join them."""

import copy

import pytest
import torch
from torch import nn

from debugger.diagnose.checks.cases import broken, diagnose, look_alike
from debugger.diagnose.checks.workloads import CLASSES, HIDDEN, Lora, batches, blobs, descend, fit, measure, mlp


def checkpoint_after(data, steps=48):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 72)
    fit(model, data, steps=steps, optimizer=optimizer, scheduler=scheduler, validation=blobs(128))
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    return copy.deepcopy({name: part.state_dict() for name, part in parts.items()})


def resume(weights_of):
    data = blobs()
    saved = checkpoint_after(data)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 72)
    if weights_of:
        model.load_state_dict(weights_of(saved), strict=False)
    optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])
    fit(model, data, steps=24, optimizer=optimizer, scheduler=scheduler, validation=blobs(128))


def with_prefix(saved):
    return {f"module.{name}": weight for name, weight in saved["model"].items()}


@broken("weights_not_loaded", blames="model.load_state_dict(weights_of", says="replaced 0% of the weights")
@pytest.mark.parametrize("weights_of", [with_prefix, lambda saved: {}], ids=["prefixed", "filtered away"])
def test_no_name_in_the_checkpoint_fits(weights_of):
    resume(weights_of)


@broken("weights_not_loaded", blames="model.load_state_dict(state)", says="replaced 0% of the weights")
def test_the_models_own_state_is_updated_with_no_name_that_fits():
    model = mlp()
    state = model.state_dict()
    state.update({name: weight for name, weight in with_prefix({"model": mlp().state_dict()}).items() if name in state})
    model.load_state_dict(state)
    fit(model, blobs())


@broken("scheduler_misconfigured", blames="resumed = torch.optim.Adam", says="is 0 in all 24 steps")
def test_a_run_resumes_after_the_end_of_its_schedule():
    saved = checkpoint_after(blobs(), steps=72)
    model = mlp()
    model.load_state_dict(saved["model"])
    resumed = torch.optim.Adam(model.parameters(), 1e-2)
    resumed.load_state_dict(saved["optimizer"])
    fit(model, blobs(), steps=24, optimizer=resumed)


def test_a_teachers_old_gradients_are_no_finding():
    def train():
        teacher = mlp()
        fit(teacher, blobs())
        student = mlp()
        optimizer = torch.optim.Adam(student.parameters(), 1e-2)
        for inputs, _ in batches(blobs(), 24):
            labels = teacher.eval()(inputs).argmax(1)
            descend(optimizer, nn.functional.cross_entropy(student(inputs), labels))

    assert diagnose(train).findings == []


@look_alike("weights_not_loaded")
def test_a_run_resumes_for_the_end_of_its_schedule():
    resume(lambda saved: saved["model"])


@broken("weights_not_loaded", blames="optimizer.load_state_dict", says="the loss starts again")
def test_only_the_optimizer_resumes():
    resume(None)


def test_each_phase_has_its_own_figures():
    diagnosis = diagnose(resume, with_prefix)
    first, _, *last = diagnosis.measurements
    assert diagnosis.steps == 72
    assert first.startswith("phase 1: 48 steps")
    (accuracy,) = (float(line.split()[2][:-2]) for line in last if line.startswith("validation accuracy"))
    assert accuracy < float(first.split()[-1][:-1]) - 10


def test_the_plot_covers_every_phase():
    curves = diagnose(resume, lambda saved: saved["model"]).curves
    assert curves["first_loss"] > 1 > 0.3 > curves["train_loss"][-1]
    assert len(curves["val_loss"]) == 16


def test_weights_that_are_swapped_in_and_out_begin_no_phase():
    def train():
        model, data = mlp(), blobs()
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for _ in range(2):
            fit(model, data, steps=24, optimizer=optimizer)
            kept = copy.deepcopy(model.state_dict())
            model.load_state_dict(mlp().state_dict())
            model.load_state_dict(kept)

    assert "48 steps in 48 backward passes" in str(diagnose(train))


def keep_the_best(duplicate):
    model = mlp()
    data = blobs()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    fit(model, data, steps=24, optimizer=optimizer)
    best = duplicate(model.state_dict())
    fit(model, data, steps=24, optimizer=optimizer)
    model.load_state_dict(best)
    measure(model, blobs(128))


@broken("weights_not_loaded", blames="best = duplicate(", says="shares its memory with the model")
def test_the_best_state_is_no_copy():
    keep_the_best(dict)


@look_alike("weights_not_loaded")
def test_the_best_state_is_loaded_at_the_end():
    keep_the_best(copy.deepcopy)


@look_alike("weights_not_loaded")
def test_an_adapter_is_loaded_by_itself():
    model = nn.Sequential(Lora(nn.Linear(16, HIDDEN)), nn.ReLU(), nn.Linear(HIDDEN, CLASSES))
    model.load_state_dict({"0.down.weight": torch.randn(4, 16) / 4}, strict=False)
    fit(model, blobs())


@look_alike("weights_not_loaded")
def test_the_state_is_edited_in_place_and_loaded_back():
    model = mlp()
    state = model.state_dict()
    state["0.bias"].mul_(0.9)
    model.load_state_dict(state)
    fit(model, blobs())


@look_alike("data_leakage")
def test_each_fold_validates_on_rows_that_another_trained_on():
    inputs, labels = blobs(768)
    for fold in range(3):
        is_held = torch.arange(768) % 3 == fold
        fit(mlp(), (inputs[~is_held], labels[~is_held]), validation=(inputs[is_held], labels[is_held]))


def cross_validate(*, resets):
    inputs, labels = blobs(768)
    model = mlp()
    initial = copy.deepcopy(model.state_dict())
    for fold in range(2):
        is_held = torch.arange(768) % 2 == fold
        if resets:
            model.load_state_dict(initial)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        fit(
            model,
            (inputs[~is_held], labels[~is_held]),
            optimizer=optimizer,
            validation=(inputs[is_held], labels[is_held]),
        )


@broken("data_leakage", blames="optimizer = torch.optim.Adam", says="of the phase before, whose weights were kept")
def test_the_folds_share_one_model():
    cross_validate(resets=False)


@look_alike("data_leakage")
def test_each_fold_loads_the_initial_weights():
    cross_validate(resets=True)


@look_alike("frozen_parameters")
def test_a_backbone_that_an_earlier_phase_trained_lightly_is_frozen():
    model = mlp(hidden=(128,))
    fit(model, blobs(), steps=24, optimizer=torch.optim.Adam(model.parameters(), 1e-3))
    tuned = nn.Sequential(copy.deepcopy(model[:-1]).requires_grad_(False), nn.Linear(128, CLASSES))
    fit(tuned, blobs(), steps=24, optimizer=torch.optim.Adam(tuned[1].parameters(), 4e-3))


@broken("softmax_before_cross_entropy", blames="fit(model, data, lambda", says="in phase 1, this softmax")
def test_a_defect_of_the_first_phase_is_reported():
    model = mlp()
    data = blobs()
    fit(model, data, lambda logits, labels: nn.functional.cross_entropy(logits.softmax(1), labels))
    fit(model, data)


@broken("lr_too_low", blames="fit(mlp_again, data, optimizer=", says="in 40 steps")
def test_a_good_first_phase_does_not_hide_a_stalled_second():
    data = blobs()
    fit(mlp(), data)
    mlp_again = mlp()
    fit(mlp_again, data, optimizer=torch.optim.Adam(mlp_again.parameters(), 1e-6))
