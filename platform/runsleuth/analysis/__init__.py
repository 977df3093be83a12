"""Run folders as dataframes. Needs neither Ray nor torch."""

from runsleuth.analysis.frames import load

__all__ = ["load"]
