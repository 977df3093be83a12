"""Reads run folders as dataframes, and compares settings over seeds. It needs neither Ray nor torch."""

from runsleuth.analysis.comparisons import probability_of_improvement, summarize, time_to_threshold
from runsleuth.analysis.frames import load

__all__ = ["load", "probability_of_improvement", "summarize", "time_to_threshold"]
