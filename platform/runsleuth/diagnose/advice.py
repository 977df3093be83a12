"""For each fault: what it is, where to look, what shows it and what to change."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Advice:
    summary: str
    place: str  # the kind of call whose line to show
    sections: tuple[str, ...]  # of the evidence
    change: str
    fixes: tuple[str, ...] = ()  # that hooks can apply, likeliest first


ADVICE = {
    "lr_too_high": Advice(
        "The learning rate is too high",
        "optimizer",
        ("optimizer", "steps"),
        "Divide the learning rate by 10 to 100.",
        ("modify_config:lr_div_100", "modify_config:lr_div_10"),
    ),
    "lr_too_low": Advice(
        "The learning rate is too low",
        "optimizer",
        ("optimizer", "steps"),
        "Multiply the learning rate by 10 to 100.",
        ("modify_config:lr_times_100", "modify_config:lr_times_10"),
    ),
    "vanishing_gradients": Advice(
        "Gradients vanish on their way to the first layers",
        "forward",
        ("gradients", "nonlinearities"),
        "Replace saturating activations with ReLU or GELU, or add normalisation or skip connections.",
    ),
    "data_leakage": Advice(
        "Validation rows are also trained on",
        "validation",
        ("overlap",),
        "Split first, and only then oversample, augment or duplicate. Remove duplicates across the split.",
    ),
    "overfitting": Advice(
        "The model is memorising its training rows",
        "validation",
        ("rows",),
        "Add data or augmentation, add dropout or weight decay, or stop at the best validation loss.",
    ),
    "batchnorm_eval_mode": Advice(
        "Batch norm is in eval mode during training",
        "forward",
        ("modes",),
        "Call model.train() before each epoch's training, after any model.eval().",
        ("fix_model_mode",),
    ),
    "scheduler_misconfigured": Advice(
        "The schedule keeps the learning rate too low",
        "scheduler_step",
        ("optimizer", "steps"),
        "Check whether the scheduler's numbers count epochs or batches, and step it as often as they assume.",
        ("modify_config:remove_scheduler",),
    ),
    "unnormalized_inputs": Advice(
        "The inputs are not normalised",
        "forward",
        ("inputs",),
        "Subtract the training inputs' mean and divide by their deviation, for every split.",
        ("patch_data_loader:normalize_inputs",),
    ),
    "label_mismatch": Advice(
        "The labels do not belong to their inputs",
        "loss",
        ("labels",),
        "Shuffle, sort and split inputs and labels with one and the same index.",
    ),
    "missing_zero_grad": Advice(
        "Gradients are never cleared",
        "backward",
        ("stale",),
        "Call optimizer.zero_grad() once for each optimizer.step().",
        ("fix_code:missing_zero_grad",),
    ),
    "detached_graph": Advice(
        "Part of the model is cut off from the loss",
        "forward",
        ("gradients",),
        "Remove the detach(), .data, no_grad or trip through numpy between those layers and the loss.",
    ),
    "missing_step": Advice(
        "The optimizer never steps",
        "backward",
        ("steps",),
        "Call optimizer.step() after loss.backward().",
        ("fix_code:missing_step",),
    ),
    "wrong_optimizer_params": Advice(
        "The optimizer does not hold the model's parameters",
        "optimizer",
        ("unoptimized",),
        "Make the optimizer from model.parameters(), after the last change to the model.",
    ),
    "softmax_before_cross_entropy": Advice(
        "The loss is given probabilities where it expects logits",
        "loss",
        ("loss",),
        "Remove the final softmax or sigmoid. The loss applies its own.",
    ),
    "loss_broadcasting": Advice(
        "The loss compares every prediction with every target",
        "loss",
        ("loss",),
        "Give predictions and targets the same shape, as with prediction.squeeze(-1).",
    ),
}
