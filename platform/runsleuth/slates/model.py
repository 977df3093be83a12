"""Seq2Slate: a transformer reads the candidates, and a pointer picks them one after another."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runsleuth.dense import Dense

TAKEN_LOGIT = -1e9  # finite, so that a step with nothing left to pick gives no NaN
PADDING = -1


class _Standardizer(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: list[float], deviation: list[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("deviation", torch.tensor(deviation))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.deviation


def _present(counts: Tensor, most: int) -> Tensor:
    return torch.arange(most, device=counts.device) < counts[:, None]


class Ranker(nn.Module):
    """Shapes: `state` [slates, features], `candidates` [slates, most, features], `counts` [slates], and an order
    [slates, most], filled up with `PADDING`. An order may stop before it has shown every candidate.

    `description` has `width`, `layers`, `heads`, and the `moments` by which features are standardised.
    """

    def __init__(self, description: Mapping[str, Any]) -> None:
        super().__init__()
        width, moments = description["width"], description["moments"]
        self.state_scale, self.candidate_scale = (_Standardizer(*moments[name]) for name in ("state", "candidates"))
        self.features = len(moments["state"][0]) + len(moments["candidates"][0])
        self.embed = Dense([self.features, width, width], "relu", last_gain=1.0)
        layers = (
            nn.TransformerEncoderLayer(width, description["heads"], 2 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(description["layers"])
        )
        self.layers, self.norm = nn.ModuleList(layers), nn.LayerNorm(width)
        self.nothing_yet = nn.Parameter(torch.zeros(width))
        self.query = Dense([3 * width + 1, 2 * width, width], "relu", last_gain=0.01)  # start near uniform

    def standardized(self, state: Tensor, candidates: Tensor) -> Tensor:
        """Each candidate's features, beside the state's."""
        state = self.state_scale(state)[:, None].expand(-1, candidates.shape[1], -1)
        return torch.cat([state, self.candidate_scale(candidates)], dim=2)

    def _encode(self, state: Tensor, candidates: Tensor, present: Tensor) -> Tensor:
        tokens = self.embed(self.standardized(state, candidates).flatten(0, 1)).unflatten(0, present.shape)
        for layer in self.layers:
            tokens = layer(tokens, src_key_padding_mask=~present)
        return torch.where(present[..., None], self.norm(tokens), 0)

    def _point(self, tokens: Tensor, present: Tensor, order: Tensor) -> Tensor:
        """Step t sees the first and the last of `order[:, :t]`, and the mean and the number of the candidates left."""
        picks = (order[..., None] == torch.arange(order.shape[1], device=order.device)).to(tokens.dtype)
        left = present[:, None] * (1 - (picks.cumsum(dim=1) - picks))
        picked, start = picks[:, :-1] @ tokens, self.nothing_yet.expand(len(tokens), 1, -1)
        last, first = (torch.cat([start, own], dim=1) for own in (picked, picked[:, :1].expand_as(picked)))
        remaining = left.sum(dim=2, keepdim=True).clamp(min=1)
        context = torch.cat([first, last, left @ tokens / remaining, 1 / remaining], dim=2)
        queries: Tensor = self.query(context.flatten(0, 1)).view_as(tokens)
        return (queries @ tokens.mT / math.sqrt(tokens.shape[2])).masked_fill(left == 0, TAKEN_LOGIT)

    def logits(self, state: Tensor, candidates: Tensor, counts: Tensor, order: Tensor) -> Tensor:
        """[slates, steps, candidates], with each step given the order's earlier picks."""
        present = _present(counts, candidates.shape[1])
        return self._point(self._encode(state, candidates, present), present, order)

    @torch.no_grad()
    def decode(self, state: Tensor, candidates: Tensor, counts: Tensor, *, greedy: bool) -> Tensor:
        """Whole orders: the likeliest pick at each step, or a sample."""
        present = _present(counts, candidates.shape[1])
        tokens, order = self._encode(state, candidates, present), torch.full_like(present, PADDING, dtype=torch.int64)
        for step in range(order.shape[1]):
            logits = self._point(tokens, present, order)[:, step]
            picks = logits.argmax(dim=1) if greedy else torch.multinomial(logits.softmax(dim=1), 1)[:, 0]
            order[:, step] = picks.where(present[:, step], PADDING)
        return order


class Baseline(nn.Module):
    """The reward to expect of a slate's candidates, in whatever order."""

    def __init__(self, features: int, hidden: list[int]) -> None:
        super().__init__()
        self.each = Dense([features, *hidden], "relu", last_gain=1.0)
        self.pooled = Dense([hidden[-1], hidden[-1], 1], "relu", last_gain=0.1)

    def forward(self, standardized: Tensor, counts: Tensor) -> Tensor:
        present = _present(counts, standardized.shape[1])
        each = self.each(standardized.flatten(0, 1)).unflatten(0, present.shape)
        estimate: Tensor = self.pooled((each * present[..., None]).sum(dim=1) / counts[:, None])
        return estimate[:, 0]
