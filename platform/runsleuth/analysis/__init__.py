"""Run folders as dataframes, and comparisons over seeds. Needs neither Ray nor torch."""

from runsleuth.analysis.comparing import probability_of_improvement, summarize, time_to_threshold
from runsleuth.analysis.frames import load

__all__ = ["load", "probability_of_improvement", "summarize", "time_to_threshold"]
