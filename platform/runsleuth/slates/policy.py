"""A trained ranker: it orders candidates, and is valued on held-out logs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from runsleuth.errors import InputError
from runsleuth.objectives import order_log_probabilities
from runsleuth.slates.estimates import off_policy_estimates
from runsleuth.slates.logs import Logs
from runsleuth.slates.model import Ranker
from runsleuth.slates.rows import Array, Slates

PREFIX = "ranker."


class SlatePolicy:
    """Orders candidates with a ranker, which may be the live one of a run in progress."""

    def __init__(self, ranker: Ranker) -> None:
        self.ranker = ranker
        self._widths = (len(ranker.state_scale.mean), len(ranker.candidate_scale.mean))

    @classmethod
    def from_weights(cls, description: Mapping[str, Any], weights: Mapping[str, Array]) -> "SlatePolicy":
        """Rebuild the ranker that a checkpoint or an export holds."""
        with torch.random.fork_rng(devices=[]):  # Building it must not move the caller's random stream.
            ranker = Ranker(description)
        tensors = {
            name.removeprefix(PREFIX): torch.tensor(value) for name, value in weights.items() if name.startswith(PREFIX)
        }
        ranker.load_state_dict(tensors)
        return cls(ranker)

    def _inputs(self, slates: Slates) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        if (widths := (slates.state.shape[1], slates.candidates.shape[2])) != self._widths:
            raise InputError(f"the policy takes {self._widths} features of a state and a candidate, not {widths}")
        return torch.tensor(slates.state), torch.tensor(slates.candidates), torch.tensor(slates.counts)

    @torch.no_grad()
    def log_probabilities(self, slates: Slates) -> Array:
        order = torch.tensor(slates.order)
        return order_log_probabilities(self.ranker.logits(*self._inputs(slates), order), order).numpy()

    def greedy_orders(self, slates: Slates) -> Array:
        return self.ranker.decode(*self._inputs(slates), greedy=True).numpy()

    def act(self, observation: Mapping[str, Any]) -> list[int]:
        """The greedy order of `observation["candidates"]` in `observation["state"]`, as indices."""
        if not (isinstance(observation, Mapping) and {"state", "candidates"} <= observation.keys()):
            raise InputError('this policy needs a dict of "state" and "candidates"')
        state, candidates = (np.array(list(observation[name]), np.float32)[None] for name in ("state", "candidates"))
        if (state.ndim, candidates.ndim) != (2, 3):
            raise InputError('"state" must be a list of numbers, and "candidates" a list of such lists')
        unused = np.zeros(1)
        return list(
            self.greedy_orders(Slates(state, candidates, np.array([candidates.shape[1]]), *[unused] * 4))[0].tolist()
        )

    def evaluate(self, logs: Logs, split: str, most: int | None) -> dict[str, float]:
        """The reward that its sampled orders would earn, from a split's rows."""
        parts = (
            (
                np.exp(self.log_probabilities(slates).astype(np.float64) - slates.log_probability),
                slates.reward,
                slates.group,
            )
            for slates in logs.in_order(split, most)
        )
        if not (estimates := off_policy_estimates(parts)):
            raise InputError(f'{logs.path} has no "{split}" rows')
        return estimates
