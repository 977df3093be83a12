"""Takes AdamW steps with gradients that were computed without autograd. All state stays in the torch optimizer."""

import torch
from torch import Tensor

from runsleuth.small_ops import scalar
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


def clip_divisor(norm: Tensor, limit: float) -> Tensor:
    """Return the scalar, at least 1, by which to divide a gradient with this scalar `norm` to clip it to `limit`."""
    return (norm + scalar(NORM_FLOOR)).div_(scalar(limit)).clamp_(min=1)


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
        self._weights = trained
        self._gradients = [weight.grad for weight in trained]
        self._slots = [[state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step")]

    def step(self) -> None:
        """Average the gradient over the learners, clip its global norm, and take one AdamW step."""
        if self._learners > 1:
            torch.distributed.all_reduce(self._flat.div_(self._learners))
        divisor = clip_divisor(torch.linalg.vector_norm(self._flat), self._grad_clip) if self._grad_clip else None
        if self._weights:
            means, mean_squares, steps = self._slots
            adamw_steps(self._weights, self._gradients, means, mean_squares, steps, self._settings, divisor)
