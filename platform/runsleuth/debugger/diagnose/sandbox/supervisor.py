"""The process between the command and the script. It isolates the script, and sees that nothing of it is left.

It is a program of its own because a namespace can be entered only by a process with one thread, and because it must
still clean up when the command is killed.
"""

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import resources

import psutil

from runsleuth.debugger.diagnose import plan as names
from runsleuth.debugger.diagnose.plan import STARTUP_FOLDER, Plan, current_plan
from runsleuth.debugger.diagnose.sandbox import libc
from runsleuth.debugger.diagnose.sandbox.isolation import Isolation
from runsleuth.debugger.diagnose.sandbox.mounts import enter_overlays
from runsleuth.debugger.diagnose.sandbox.places import remove_scratch
from runsleuth.debugger.diagnose.sandbox.working_copy import enter_copy
from runsleuth.errors import InputError, one_line

POLL_SECONDS = 0.02
PR_SET_CHILD_SUBREAPER = 36

Entrance = Callable[[], tuple[Isolation, list[str]]]


class _StartError(Exception):
    """The script could not be started in one of the modes."""


class _StopRequest(BaseException):
    """The command has asked for the end, or has died."""


def supervisor_command(arguments: list[str]) -> list[str]:
    """Return the command that runs Python with `arguments` in the sandbox. Its environment must hold the plan."""
    package_parent = os.path.dirname(str(resources.files("runsleuth")))
    program = f"import sys; sys.path.append({package_parent!r}); from {__name__} import main; main()"
    return [sys.executable, "-P", "-c", program, *arguments]


def main() -> None:
    """Run the script, and exit with 0 if it did."""
    plan = current_plan()
    if sys.platform == "linux":
        with suppress(OSError):  # then orphans are still found by their environment
            libc.call("prctl", PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, _request_stop)
    succeeded = False
    try:
        succeeded = _wait(_start_isolated(plan, sys.argv[1:]), plan) == 0
    except _StartError as error:
        plan.path(names.NOT_STARTED).write_text(str(error), errors="backslashreplace")
    except _StopRequest:
        pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _end_descendants()
        end_strays(plan)
        if os.getppid() != plan.parent:
            remove_scratch(plan.scratch)
    sys.exit(0 if succeeded else 1)


def end_strays(plan: Plan) -> None:
    """Kill the processes that are known by their plan, though they are no longer our descendants."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(names.VARIABLE) == plan.encoded():
                process.kill()


def _request_stop(*_: object) -> None:
    raise _StopRequest


def _start_isolated(plan: Plan, arguments: list[str]) -> int:
    reason = "mount namespaces need Linux"
    if sys.platform == "linux":
        try:
            return _start(plan, lambda: (enter_overlays(plan.scratch, plan.folder, arguments), arguments))
        except _StartError as error:
            reason = f"no mount namespace with overlays: {error}"
    return _start(plan, lambda: enter_copy(plan.scratch, plan.folder, arguments, reason))


def _start(plan: Plan, enter: Entrance) -> int:
    """Return the id of a child that has entered the sandbox and become the script."""
    reading, writing = os.pipe()  # closed by a successful exec
    child = os.fork()
    if child == 0:
        try:
            _become_script(plan, enter)
        except Exception as error:
            os.write(writing, os.fsencode(_describe(error)))
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading, "rb") as pipe:
        failure = os.fsdecode(pipe.read())
    if not failure and plan.path(names.ISOLATION).exists():
        return child
    _, status = os.waitpid(child, 0)
    plan.path(names.ISOLATION).unlink(missing_ok=True)
    # A seccomp filter may answer a forbidden call by killing the caller.
    raise _StartError(failure or f"it ended with status {os.waitstatus_to_exitcode(status)}")


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror and not error.filename:
        return error.strerror
    return str(error) if isinstance(error, OSError | InputError) else one_line(error)


def _become_script(plan: Plan, enter: Entrance) -> None:
    os.setsid()  # a script that signals its own group must not end us
    isolation, arguments = enter()
    isolation.save(plan.path(names.ISOLATION))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(STARTUP_FOLDER), os.environ.get("PYTHONPATH"))))
    os.execv(sys.executable, [sys.executable, *arguments])


def _wait(script: int, plan: Plan) -> int:
    """Return the script's exit status. Orphans that end meanwhile are reaped."""
    while os.getppid() == plan.parent:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == script:
            return status
        if not ended:
            time.sleep(POLL_SECONDS)
    raise _StopRequest


def _end_descendants() -> None:
    """Kill until none is left, since one may fork while the others die."""
    with suppress(ChildProcessError):
        while True:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            os.wait()
