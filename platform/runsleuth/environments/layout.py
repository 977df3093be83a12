"""Says where each part of an observation lies in the flat vector that stands for it."""

from collections.abc import Iterator
from dataclasses import dataclass

from gymnasium.spaces import Box

from runsleuth.environments.observations import flat_width
from runsleuth.environments.spaces import Description, channel_axis


@dataclass(frozen=True)
class Image:
    """One image among an observation's entries."""

    entries: slice
    shape: tuple[int, ...]
    channel_axis: int
    has_byte_pixels: bool

    @property
    def channels(self) -> int:
        """The number of its colours or stacked frames."""
        return self.shape[self.channel_axis]

    @property
    def sides(self) -> list[int]:
        """Its height and its width."""
        return [side for axis, side in enumerate(self.shape) if axis != self.channel_axis]


def _boxes_in(description: Description, start: int = 0) -> Iterator[tuple[Description, slice]]:
    """Yield each Box of an observation space, at any depth, with its stretch of the flat vector."""
    if description["kind"] == "box":
        yield description, slice(start, start + flat_width(description))
    for part in description.get("parts", ()):
        yield from _boxes_in(part, start)
        start += flat_width(part)


def images_in(description: Description) -> list[Image]:
    """Return the images of an observation space, at any depth, in the order of the flat vector."""
    images = []
    for box, entries in _boxes_in(description):
        shape = tuple(box["shape"])
        axis = channel_axis(Box(0, 1, shape))
        if axis is not None:
            images.append(Image(entries, shape, axis, has_byte_pixels=box["dtype"] == "uint8"))
    return images


def byte_stretches(description: Description) -> list[slice]:
    """Return the stretches of the flat vector that come from a Box of uint8, at any depth."""
    return [entries for box, entries in _boxes_in(description) if box["dtype"] == "uint8"]


def between(images: list[Image], width: int) -> list[slice]:
    """Return the stretches of a flat vector that belong to none of its images."""
    starts = [0, *(image.entries.stop for image in images)]
    stops = [*(image.entries.start for image in images), width]
    return [slice(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]
