"""These functions say whether a run is sound or broken, against its twin: the same run without the fault."""

from runsleuth.debugger.cases.training import Skill

MIN_TWIN_SKILL = 0.3  # below this a fault has nothing to break


def is_sound(run: Skill, twin: Skill) -> bool:
    """Say whether the run is nearly as skilled as its twin, and its own validation reports that honestly."""
    return _is_within(run, twin, least_share=0.9, most_overstatement=0.10)


def is_broken(run: Skill, twin: Skill) -> bool:
    """Say whether the run is clearly not sound. A run that is neither makes no case, as its label would be luck."""
    return not _is_within(run, twin, least_share=0.8, most_overstatement=0.15)


def _is_within(run: Skill, twin: Skill, least_share: float, most_overstatement: float) -> bool:
    return run.clean >= least_share * twin.clean and run.reported - run.clean <= most_overstatement
