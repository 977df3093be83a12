"""These are the bodies of next-token models. Each maps [rows, positions, width] to the same shape.

A body that is not `causal` has the same weights, and lets a position see the later ones.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

TOKEN_WIDTH = 16
KERNEL_SIZE = 3


class Attention(nn.Module):
    """This is one block of self-attention with a skip connection, over learned positions."""

    def __init__(self, positions: int, causal: bool) -> None:
        super().__init__()
        self.causal = causal
        self.positions = nn.Embedding(positions, TOKEN_WIDTH)
        self.norm = nn.LayerNorm(TOKEN_WIDTH)
        self.queries_keys_values = nn.Linear(TOKEN_WIDTH, 3 * TOKEN_WIDTH)

    def forward(self, embedded: Tensor) -> Tensor:
        """Return each position's own vector, plus what it attends to."""
        placed: Tensor = embedded + self.positions(torch.arange(embedded.shape[1]))
        queries, keys, values = self.queries_keys_values(self.norm(placed)).chunk(3, dim=-1)
        return placed + functional.scaled_dot_product_attention(queries, keys, values, is_causal=self.causal)


class Convolution(nn.Module):
    """This is a convolution along the positions. It is causal when all its padding is on the left."""

    def __init__(self, _positions: int, causal: bool) -> None:
        super().__init__()
        self.padding = (KERNEL_SIZE - 1, 0) if causal else (KERNEL_SIZE // 2, KERNEL_SIZE // 2)
        self.filters = nn.Conv1d(TOKEN_WIDTH, TOKEN_WIDTH, KERNEL_SIZE)

    def forward(self, embedded: Tensor) -> Tensor:
        """Return the filters' response at each position."""
        responses: Tensor = self.filters(functional.pad(embedded.mT, self.padding))
        return responses.mT


class Recurrence(nn.Module):
    """This is a recurrent cell. It is causal unless it also reads the text backwards."""

    def __init__(self, cell: type[nn.GRU | nn.LSTM], _positions: int, causal: bool) -> None:
        super().__init__()
        self.causal = causal
        self.cell = cell(TOKEN_WIDTH, TOKEN_WIDTH, batch_first=True)

    def forward(self, embedded: Tensor) -> Tensor:
        """Return the cell's output at each position."""
        outputs: Tensor = self.cell(embedded)[0]
        if not self.causal:
            outputs = outputs + self.cell(embedded.flip(1))[0].flip(1)
        return outputs


# Only these architectures predict tokens.
TOKEN_BODIES: dict[str, Callable[[int, bool], nn.Module]] = {
    "cnn": Convolution,
    "transformer": Attention,
    "gru": partial(Recurrence, nn.GRU),
    "lstm": partial(Recurrence, nn.LSTM),
}
