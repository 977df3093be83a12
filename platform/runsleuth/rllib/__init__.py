"""RLlib parts. The three names here drop into a stock RLlib config."""

from runsleuth.rllib.callbacks import CurriculumCallback, RewardComponentCallback
from runsleuth.rllib.clip_mixin import AdjointClipMixin

__all__ = ["AdjointClipMixin", "CurriculumCallback", "RewardComponentCallback"]
