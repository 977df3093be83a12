"""An encoder turns flat observations into the features that the policy and the value network share.

Each takes two [rows, entries] tensors: the `raw` observations, and the `standardized` ones, which are None unless the
run normalises observations. It returns [rows, features].
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.nn.functional import conv2d

from runsleuth.envs.layout import between
from runsleuth.envs.observations import flat_width
from runsleuth.envs.parts import NamedPart, blaming, make_part
from runsleuth.envs.spaces import Description
from runsleuth.errors import InputError
from runsleuth.models.architecture import CNN
from runsleuth.models.dense import HIDDEN_GAIN, initialized

TRIAL_ROWS = (3, 1)  # Evaluation passes a single row, whose batch axis a careless `squeeze` would remove.
INTEGERS = {2: torch.int16, 4: torch.int32}  # by their bytes, for each stride of a first convolution


class ImageEncoder(nn.Sequential):
    """Applies a built-in CNN to one image."""

    def __init__(self, cnn: CNN, *, orthogonal: bool) -> None:
        layers: list[nn.Module] = []
        channels = cnn.image.channels
        for plan in cnn.convolutions:
            convolution = nn.Conv2d(channels, plan.filters, kernel_size=plan.kernel, stride=plan.stride)
            layers += [initialized(convolution, HIDDEN_GAIN, orthogonal=orthogonal), nn.ReLU(inplace=True)]
            channels = plan.filters
        layers.append(nn.Flatten())
        if cnn.dense:
            dense = nn.Linear(cnn.convolved_widths[-1], cnn.dense)
            layers += [initialized(dense, HIDDEN_GAIN, orthogonal=orthogonal), nn.ReLU(inplace=True)]
        super().__init__(*layers)
        self.image = cnn.image
        self.features = cnn.features

    def forward(self, raw: Tensor, standardized: Tensor | None) -> Tensor:  # type: ignore[override]
        """Map [rows, entries] to [rows, features]. Bytes are scaled to [0, 1], unless they have been standardised."""
        image = self.image
        entries = (raw if standardized is None else standardized)[:, image.entries]
        pixels = entries.unflatten(1, image.four_axes).movedim(1, 3).flatten(3).movedim(3, 1)
        first, *others = self
        assert isinstance(first, nn.Conv2d)
        weight: Tensor = first.weight
        stride, _ = first.stride
        if image.has_byte_pixels and standardized is None:
            weight = weight / 255
        strides = (stride, stride)
        if _can_fold(pixels, stride):
            pixels, weight = _folded(pixels, weight, stride)
            strides = (stride, 1)
        # Convolutions are fastest with the channels last in memory, and bytes are the cheapest to rearrange.
        features = conv2d(pixels.contiguous(memory_format=torch.channels_last).float(), weight, first.bias, strides)
        for layer in others:
            features = layer(features)
        return features


def _can_fold(pixels: Tensor, stride: int) -> bool:
    """Say whether `pixels`, [rows, channels, height, width], can be read as integers of `stride` bytes along a line."""
    if pixels.dtype != torch.uint8 or not pixels.is_cpu or torch.compiler.is_compiling():
        return False
    return pixels.is_contiguous() and pixels.shape[3] % stride == pixels.storage_offset() % stride == 0


def _folded(pixels: Tensor, weight: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """Rewrite a convolution so that the `stride` neighbours along a line are further channels of one pixel.

    They can then be moved to the channels-last order as one integer, which is `stride` times as fast.

    Args:
        pixels: [rows, channels, height, width], which becomes [rows, channels * stride, height, width / stride].
        weight: [filters, channels, side, side], which changes likewise.
    """
    rows, channels, height, width = pixels.shape
    integers = pixels.flatten().view(INTEGERS[stride]).view(rows, channels, height * width // stride)
    moved = integers.mT.contiguous().flatten().view(torch.uint8).view(rows, height, width // stride, channels * stride)
    return moved.movedim(3, 1), weight.unflatten(3, (-1, stride)).movedim(4, 2).flatten(1, 2)


class PartsEncoder(nn.Module):
    """Gives each image of a Dict or Tuple its own CNN. The other entries are appended to the CNNs' features."""

    def __init__(self, cnns: Sequence[CNN], width: int, *, orthogonal: bool) -> None:
        super().__init__()
        self.images = nn.ModuleList(ImageEncoder(cnn, orthogonal=orthogonal) for cnn in cnns)
        self._others = between([cnn.image for cnn in cnns], width)
        other_entries = sum(columns.stop - columns.start for columns in self._others)
        self.features = sum(cnn.features for cnn in cnns) + other_entries

    def forward(self, raw: Tensor, standardized: Tensor | None) -> Tensor:
        """Return the concatenated features of all the parts, [rows, features], from [rows, entries]."""
        entries = raw if standardized is None else standardized
        from_images = [encoder(raw, standardized) for encoder in self.images]
        return torch.cat([*from_images, *(entries[:, columns] for columns in self._others)], dim=1)


def structured(description: Description, raw: Tensor, standardized: Tensor | None) -> Any:
    """Put flat observations, [..., entries], back into the env's own form, with its dicts, tuples and shapes.

    A Box becomes float32, and a discrete value int64. Only a Box is ever standardised.
    """
    if description["kind"] == "box":
        entries = raw.float() if standardized is None else standardized
        return entries.reshape(*entries.shape[:-1], *description["shape"])
    if "parts" not in description:
        return _choices(description, one_hot=raw)
    parts = []
    start = 0
    for part in description["parts"]:
        columns = slice(start, start + flat_width(part))
        parts.append(structured(part, raw[..., columns], None if standardized is None else standardized[..., columns]))
        start = columns.stop
    return dict(zip(description["keys"], parts, strict=True)) if "keys" in description else tuple(parts)


def _choices(description: Description, one_hot: Tensor) -> Tensor:
    """Decode one-hot entries, [..., sum of the counts], into discrete values, [..., *the space's shape]."""
    counts = np.array(description["n"])
    each_choice = one_hot.split(counts.ravel().tolist(), dim=-1)
    starts = np.ravel(description["start"]).tolist()
    chosen = [choice.argmax(dim=-1) + start for choice, start in zip(each_choice, starts, strict=True)]
    return torch.stack(chosen, dim=-1).reshape((*one_hot.shape[:-1], *counts.shape))


def shown(output: object) -> str:
    """Describe what a user's network has returned, for a message."""
    if isinstance(output, Tensor):
        return f"a {output.dtype} tensor of shape {list(output.shape)}".replace("torch.", "")
    return "None" if output is None else f"a {type(output).__name__}"


class UserEncoder(nn.Module):
    """Wraps the user's encoder, and passes it observations in the env's own form."""

    def __init__(self, part: NamedPart, space: Space[Any], description: Description) -> None:
        super().__init__()
        network = make_part("encoder", part, space)
        if not isinstance(network, nn.Module):
            raise InputError(f'the encoder "{part["id"]}" must be a torch.nn.Module, not {shown(network)}')
        self.network = network
        self._description = description
        with blaming(f'the encoder "{part["id"]}"'):
            self.features = self._count_features()

    def forward(self, raw: Tensor, standardized: Tensor | None) -> Tensor:
        """Return the user's features, [rows, features], from [rows, entries]."""
        # It gets a copy, since it may scale its input in place, and the batch is used again.
        features: Tensor = self.network(structured(self._description, raw.to(torch.float32, copy=True), standardized))
        return features

    @torch.no_grad()
    def _count_features(self) -> int:
        """Run the encoder on a few rows, which also sizes any lazy layers, and return its number of features."""
        self.eval()
        widths = set()
        for rows in TRIAL_ROWS:
            features = self(torch.zeros(rows, flat_width(self._description)), None)
            has_rows = isinstance(features, Tensor) and features.ndim == 2 and len(features) == rows
            if not (has_rows and features.dtype == torch.float32 and math.prod(features.shape)):
                raise InputError(f"it must return float32 [rows, features], and for {rows} rows gave {shown(features)}")
            widths.add(features.shape[1])
        self.train()
        if len(widths) > 1:
            raise InputError("the number of its features must not depend on the number of rows")
        return int(widths.pop())
