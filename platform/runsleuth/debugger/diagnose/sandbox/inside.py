"""The sandbox's part in each Python process of the script."""

import atexit

from runsleuth.debugger.diagnose.plan import ISOLATION, NOTES, current_plan
from runsleuth.debugger.diagnose.sandbox.guard import Guard
from runsleuth.debugger.diagnose.sandbox.isolation import Isolation
from runsleuth.debugger.diagnose.sandbox.refusals import Note, add_note, note_uncaught_error
from runsleuth.debugger.diagnose.sandbox.renames import mend_renames


def before_script() -> None:
    """Set up what must be in place before the script's first line."""
    isolation = Isolation.load(current_plan().path(ISOLATION))
    atexit.register(note_uncaught_error, current_plan().path(NOTES))
    if isolation.refuses_writes:
        mend_renames()
    if isolation.mode == "python":
        Guard(isolation, _note_refusal).watch_python()


def after_torch() -> None:
    """Guard torch's own writers, where no fence does."""
    isolation = Isolation.load(current_plan().path(ISOLATION))
    if isolation.mode == "python" and not isolation.fence:
        Guard(isolation, _note_refusal).watch_torch()


def _note_refusal(path: str) -> None:
    add_note(current_plan().path(NOTES), Note("refused", paths=[path]))
