"""Says for each fault what it is, where to look, what shows it and what to change."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Advice:
    """This is what the user is told about one fault."""

    summary: str
    call: str  # the kind of call whose source line is shown
    topics: tuple[str, ...]  # of the measurements that are shown, as `findings.measurements` names them
    change: str
    fixes: tuple[str, ...] = ()  # that hooks can apply, likeliest first


# A key is a cause, or for the cause `code_bug` the name of the bug.
ADVICE = {
    "lr_too_high": Advice(
        summary="The learning rate is too high",
        call="optimizer",
        topics=("optimizer", "steps"),
        change="Divide the learning rate by 10 to 100.",
        fixes=("modify_config:lr_div_100", "modify_config:lr_div_10"),
    ),
    "lr_too_low": Advice(
        summary="The learning rate is too low",
        call="optimizer",
        topics=("optimizer", "steps"),
        change="Multiply the learning rate by 10 to 100.",
        fixes=("modify_config:lr_times_100", "modify_config:lr_times_10"),
    ),
    "vanishing_gradients": Advice(
        summary="Gradients vanish on their way to the first layers",
        call="forward",
        topics=("gradients", "nonlinearities"),
        change="Replace saturating activations with ReLU or GELU, or add normalisation or skip connections.",
    ),
    "data_leakage": Advice(
        summary="Validation rows are also trained on",
        call="validation",
        topics=("overlap",),
        change="Split first, and only then oversample, augment or duplicate. Remove duplicates across the split.",
    ),
    "overfitting": Advice(
        summary="The model is memorising its training rows",
        call="validation",
        topics=("rows",),
        change="Add data or augmentation, add dropout or weight decay, or stop at the best validation loss.",
    ),
    "batchnorm_eval_mode": Advice(
        summary="Batch norm is in eval mode during training",
        call="forward",
        topics=("modes",),
        change="Call model.train() before each epoch's training, after any model.eval().",
        fixes=("fix_model_mode",),
    ),
    "scheduler_misconfigured": Advice(
        summary="The schedule keeps the learning rate too low",
        call="scheduler_step",
        topics=("optimizer", "steps"),
        change="Check whether the scheduler's numbers count epochs or batches, and step it as often as they assume.",
        fixes=("modify_config:remove_scheduler",),
    ),
    "unnormalized_inputs": Advice(
        summary="The inputs are not normalised",
        call="forward",
        topics=("inputs",),
        change="Subtract the training inputs' mean and divide by their deviation, for every split.",
        fixes=("patch_data_loader:normalize_inputs",),
    ),
    "label_mismatch": Advice(
        summary="The labels do not belong to their inputs",
        call="loss",
        topics=("labels",),
        change="Shuffle, sort and split inputs and labels with one and the same index.",
    ),
    "missing_zero_grad": Advice(
        summary="Gradients are never cleared",
        call="backward",
        topics=("stale",),
        change="Call optimizer.zero_grad() once for each optimizer.step().",
        fixes=("fix_code:missing_zero_grad",),
    ),
    "detached_graph": Advice(
        summary="Part of the model is cut off from the loss",
        call="forward",
        topics=("gradients",),
        change="Remove the detach(), .data, no_grad or trip through numpy between those layers and the loss.",
    ),
    "missing_step": Advice(
        summary="The optimizer never steps",
        call="backward",
        topics=("steps",),
        change="Call optimizer.step() after loss.backward().",
        fixes=("fix_code:missing_step",),
    ),
    "wrong_optimizer_params": Advice(
        summary="The optimizer does not hold the model's parameters",
        call="optimizer",
        topics=("unoptimized",),
        change="Make the optimizer from model.parameters(), after the last change to the model.",
    ),
    "softmax_before_cross_entropy": Advice(
        summary="The loss is given probabilities where it expects logits",
        call="loss",
        topics=("loss",),
        change="Remove the final softmax or sigmoid. The loss applies its own.",
    ),
    "loss_broadcasting": Advice(
        summary="The loss compares every prediction with every target",
        call="loss",
        topics=("loss",),
        change="Give predictions and targets the same shape, as with prediction.squeeze(-1).",
    ),
}
