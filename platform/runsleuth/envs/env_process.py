"""The code that runs in the envs' subprocesses. `subprocess_vector` is the runner's end.

    runner ─► launcher ─► supervisor ─► a process for each share of the envs ─► whatever the envs start

The launcher is a new interpreter, so the envs inherit no thread, lock, port or GPU context, and the user's script is
not run again. It forks before it imports any of the user's code, which saves importing numpy and Gymnasium each time.
When the runner writes to the supervisor's standard input, or dies, the supervisor ends them all. It is not the
runner's direct child, since Ray kills those outright along with an actor.
"""

import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import gymnasium
import psutil
from gymnasium.envs.registration import EnvSpec

from runsleuth.envs.batches import AutoresetEnv, Step
from runsleuth.envs.copies import EnvFactory
from runsleuth.envs.hangs import refusing_exit, where_stuck
from runsleuth.envs.parts import import_source
from runsleuth.envs.random_state import separate_streams
from runsleuth.envs.resolver import env_class
from runsleuth.errors import message_of, one_line

GRACE_SECONDS = 3  # for abandoned envs to close, before they are killed


class Assignment(NamedTuple):
    """Tells a subprocess which env to make, with any definitions that exist only in the runner's script or notebook."""

    factory: EnvFactory
    seed: int | None  # for its global random streams
    registered: EnvSpec | None
    main_names: dict[str, Any]


class Failure(NamedTuple):
    """Sent in place of an answer when the env has raised."""

    error: BaseException


class _Abandoned(BaseException):
    """Raised inside an env whose runner has gone, to interrupt it."""


def _can_be_sent(value: object) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True


def _pickled_steps(steps: list[Step]) -> bytes:
    """Leave out the entries of `info` that cannot leave the process, such as a socket."""
    try:
        return pickle.dumps(steps)
    except Exception:
        return pickle.dumps([(*rest, dict(filter(_can_be_sent, info.items()))) for *rest, info in steps])


def _failure(error: BaseException) -> Failure:
    """Return the error with its traceback as a note. Its class may be one that only this process has imported."""
    trace = "".join(traceback.format_exception(error))
    is_known_to_runner = type(error).__module__ in ("builtins", "runsleuth.errors")
    if not (is_known_to_runner and _can_be_sent(error)):
        error = RuntimeError(one_line(error))
    elif not error.args:  # Its traceback, which alone says what went wrong, cannot be sent.
        error.args = (message_of(error),)
    error.add_note(f"In the env's own process:\n{trace}")
    return Failure(error)


class _Server:
    """Answers a runner's requests about one env. Each request names a method."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._autoreset_env: AutoresetEnv
        self._is_open = False

    def load(self) -> None:
        assignment = self._assignment
        vars(sys.modules["__main__"]).update(assignment.main_names)
        if assignment.registered:
            gymnasium.registry[assignment.registered.id] = assignment.registered
        env_class(assignment.factory.env_id)
        for wrapper in assignment.factory.wrappers:
            import_source(wrapper["id"].rpartition(":")[0])

    def make(self, env_index: int, earlier_copies: int) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
        factory = self._assignment.factory
        separate_streams(factory.env_id, self._assignment.seed, keys=(earlier_copies, 0))
        env = factory.make(env_index, earlier_copies)
        self._autoreset_env = AutoresetEnv(env)
        self._is_open = True
        # A constructor may have seeded them alike in every copy.
        separate_streams(factory.env_id, self._assignment.seed, keys=(earlier_copies, 1))
        return env.observation_space, env.action_space

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Step:
        return self._autoreset_env.reset(seed, options)

    def step(self, action: Any) -> Step:
        return self._autoreset_env.step(action)

    def call(self, name: str, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        attribute = self._autoreset_env.env.get_wrapper_attr(name)
        result = attribute(*arguments, **options) if callable(attribute) else attribute
        return result if _can_be_sent(result) else None

    def private_bytes(self) -> int:
        this = psutil.Process()
        total = 0
        for process in (this, *this.children(recursive=True)):  # The env may have started a simulator.
            with suppress(psutil.Error):
                total += process.memory_full_info().uss
        return total

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._autoreset_env.env.close()


def _abandon(number: int, frame: object) -> NoReturn:
    raise _Abandoned


def _report_location(questions: Connection) -> None:
    """Answer each of the runner's questions with the line that the env is executing."""
    with suppress(EOFError, OSError):
        while True:
            questions.recv_bytes()
            questions.send(where_stuck())


def _serve(requests: Connection, questions: Connection) -> None:
    """Answer requests until the envs are closed, fail or are abandoned. A request has arguments for each env."""
    signal.signal(signal.SIGTERM, _abandon)
    threading.Thread(target=_report_location, args=[questions], daemon=True).start()
    servers: list[_Server] = []
    try:
        give_assignment = requests.recv()
        assignment: Assignment = give_assignment()
        with refusing_exit(assignment.factory.env_id):
            while True:
                method, arguments = pickle.loads(requests.recv_bytes())
                servers = servers or [_Server(assignment) for _ in arguments]
                answers = [getattr(server, method)(*own) for server, own in zip(servers, arguments, strict=True)]
                requests.send_bytes(_pickled_steps(answers) if method in ("step", "reset") else pickle.dumps(answers))
    except _Abandoned:
        pass
    except BaseException as error:
        with suppress(OSError):  # The error may be that the runner has gone.
            requests.send(_failure(error))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for server in servers:
            server.close()


def _fork_env(channel: tuple[int, int], all_descriptors: set[int]) -> int:
    """Start the process of one share of the envs, and return its id."""
    pid = os.fork()
    if pid:
        return pid
    try:
        for descriptor in all_descriptors - set(channel):
            os.close(descriptor)
        for descriptor in channel:
            os.set_inheritable(descriptor, False)  # A simulator that held it would hide the env's death.
        os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
        _serve(*map(Connection, channel))
    finally:
        os._exit(0)


def _end_all(envs: Sequence[psutil.Process]) -> None:
    """Let the envs close. Then kill what is left, this process too."""
    descendants = psutil.Process().children(recursive=True)  # Some may have left the process group.
    for env in envs:
        with suppress(psutil.Error):
            env.terminate()
    psutil.wait_procs(envs, GRACE_SECONDS)
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()
    os.killpg(0, signal.SIGKILL)


def main(channels: Sequence[tuple[int, int]]) -> None:
    """Start a process for each pair of file descriptors, and supervise them."""
    descriptors = {descriptor for pair in channels for descriptor in pair}
    is_launcher = bool(os.fork())
    envs = [] if is_launcher else [psutil.Process(_fork_env(pair, descriptors)) for pair in channels]
    for descriptor in descriptors:
        os.close(descriptor)
    if is_launcher:
        os.wait()
    else:
        os.read(sys.stdin.fileno(), 1)
        _end_all(envs)
