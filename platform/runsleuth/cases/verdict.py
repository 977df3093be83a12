"""When a run is broken, and when it has recovered. The twin is the same run without the fault."""

from runsleuth.cases.training import Skill

MIN_TWIN_SKILL = 0.3  # below this a fault has nothing to break


def _holds(run: Skill, twin: Skill, share: float, overstatement: float) -> bool:
    return run.clean >= share * twin.clean and run.reported - run.clean <= overstatement


def is_sound(run: Skill, twin: Skill) -> bool:
    """Nearly as skilled as the twin, and honest about it on its own validation rows."""
    return _holds(run, twin, share=0.9, overstatement=0.10)


def is_broken(run: Skill, twin: Skill) -> bool:
    """Clearly not sound. Runs between the two verdicts become no case, as their label would be luck."""
    return not _holds(run, twin, share=0.8, overstatement=0.15)
