"""Takes AdamW steps with gradients that were computed without autograd. All state stays in the torch optimizer."""

from collections.abc import Mapping

import torch
from torch import Tensor

from runsleuth.arrays import Array, as_array, as_tensor
from runsleuth.torch_private import adamw_settings, adamw_steps

NORM_FLOOR = 1e-6  # what `torch.nn.utils.clip_grad_norm_` adds to the norm


def adam_state(optimizer: torch.optim.AdamW, weight: Tensor) -> dict[str, Tensor]:
    """Return a weight's state in a fused AdamW, creating it if need be. torch creates it only at the first step."""
    state: dict[str, Tensor] = optimizer.state[weight]
    if not state:
        state["step"] = weight.new_zeros((), dtype=torch.float32)
        state["exp_avg"] = torch.zeros_like(weight)
        state["exp_avg_sq"] = torch.zeros_like(weight)
    return state


def take_step(
    gradient: Tensor,
    slots: list[list[Tensor]],
    settings: Mapping[str, float],
    grad_clip: float | None,
    learners: int,
    returns_norm: bool = False,
) -> Array:
    """Average the gradient over the learners, clip its global norm, and take one AdamW step.

    Args:
        gradient: [entries], of which the gradients in `slots` are views.
        slots: the weights, their gradients, Adam's two moments and its step counts.
        returns_norm: whether the caller needs the result, which is the norm before clipping, [1].
    """
    if learners > 1:
        torch.distributed.all_reduce(gradient.div_(learners))
    norm = divisor = None
    if grad_clip or returns_norm:
        norm = as_array(torch.linalg.vector_norm(gradient, keepdim=True))
        divisor = as_tensor(((norm + NORM_FLOOR) / grad_clip).clip(min=1)) if grad_clip else None
    weights, gradients, means, mean_squares, steps = slots
    if weights:
        adamw_steps(weights, gradients, means, mean_squares, steps, settings, divisor)
    return norm


class FlatAdamW:
    """Makes each weight's `grad` a view of one flat tensor, which the caller fills before each `step`.

    It is valid until the optimizer's settings or state are replaced. Frozen weights get a `grad` too, but are not
    updated.
    """

    def __init__(self, optimizer: torch.optim.AdamW, grad_clip: float | None = None, learners: int = 1) -> None:
        self._settings = adamw_settings(optimizer)
        self._grad_clip = grad_clip
        self._learners = learners
        weights = optimizer.param_groups[0]["params"]
        sizes = [weight.numel() for weight in weights]
        self._flat = weights[0].new_zeros(sum(sizes))
        for weight, part in zip(weights, self._flat.split(sizes), strict=True):
            # The kernel walks all tensors in the order of their memory, and a user's weight may be channels-last.
            weight.grad = part.as_strided(weight.shape, weight.stride())

        trained = [weight for weight in weights if weight.requires_grad]
        states = [adam_state(optimizer, weight) for weight in trained]
        self._slots = [trained, [weight.grad for weight in trained]]
        self._slots += [[state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step")]

    def step(self) -> None:
        """Take one step with the gradients as they are now."""
        take_step(self._flat, self._slots, self._settings, self._grad_clip, self._learners)
