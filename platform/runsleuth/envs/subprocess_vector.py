"""A vector env that steps its envs in subprocesses. `env_process` is the other end.

Gymnasium's AsyncVectorEnv does not serve here. It opens one more env in the parent, and either forks a process that
has Ray's and torch's threads or runs the user's script again. Its processes outlive a killed parent if they are stuck.
"""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import CloudpickleWrapper, batch_space

from runsleuth.envs import env_process
from runsleuth.envs.batches import Seeds, each_action, joined, seed_for_each, stacked
from runsleuth.envs.copies import EnvFactory
from runsleuth.envs.env_process import Assignment, Failure
from runsleuth.envs.hangs import EnvCrashedError, locating_with, note_answer, starting_processes
from runsleuth.envs.resolver import find_spec
from runsleuth.errors import InputError

LAUNCHER = (
    "import json, sys; sys.path[:], channels = json.loads(sys.argv.pop());"
    f"import {env_process.__name__} as process; process.main(channels)"
)
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
LOCATE_TIMEOUT_SECONDS = 1  # for a stuck env's process to say where it is
MAIN = "__main__"
# Each group of envs costs the runner one more pass through its network for each step.
MIN_GROUP_SIZE = 4
MAX_GROUPS = 8


def _assignment(factory: EnvFactory, seed: int | None) -> bytes:
    """Pickle the factory, and by value whatever a new interpreter could not import."""
    ids = [factory.env_id, *(wrapper["id"] for wrapper in factory.wrappers)]
    in_main = [code_id.removeprefix(f"{MAIN}:") for code_id in ids if code_id.startswith(f"{MAIN}:")]
    defined = vars(sys.modules[MAIN])
    main_names = {name: defined[name] for name in in_main if name in defined}
    registers_itself = factory.env_id.rpartition(":")[0] not in ("", MAIN)
    registered = None if registers_itself else find_spec(factory.env_id)
    assignment = Assignment(factory, seed, registered, main_names)
    return pickle.dumps(CloudpickleWrapper(lambda: assignment))  # type: ignore[arg-type, return-value]


def _equal_slices(length: int, count: int) -> list[slice]:
    """Divide a sequence into parts that are as equal as can be."""
    return [slice(length * number // count, length * (number + 1) // count) for number in range(count)]


class SubprocessVectorEnv(gymnasium.vector.VectorEnv[Any, Any, Any]):
    """Returns the same steps as `LoopedEnvs`, computed in parallel. Any failure or interruption closes it.

    `seed` is for the global random streams of the processes, which all differ. Without a number of `processes`, each
    env has its own. Envs that share one are stepped in turn, for one message.
    """

    def __init__(
        self,
        factory: EnvFactory,
        env_indices: range,
        seed: int | None,
        list_infos: bool = False,
        processes: int | None = None,
    ) -> None:
        self.num_envs = len(env_indices)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self._env_id = factory.env_id
        self._list_infos = list_infos
        self._requests: list[Connection] = []
        self._questions: list[Connection] = []  # These are answered even while the env is stuck.
        self._latest: list[Any] = [None] * self.num_envs  # each env's step, while they are stepped in groups
        self._shares = _equal_slices(self.num_envs, min(processes or self.num_envs, self.num_envs))  # by process
        count = min(max(self.num_envs // MIN_GROUP_SIZE, 1), MAX_GROUPS, len(self._shares))
        in_groups = [self._shares[members] for members in _equal_slices(len(self._shares), count)]
        self.groups = [slice(shares[0].start, shares[-1].stop) for shares in in_groups]
        self._awaited = 0  # the process whose answer comes next
        assignment = _assignment(factory, seed)
        self._launcher = self._launch()
        try:
            self._open(assignment, env_indices)
        except BaseException:
            self.close()
            raise
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def _launch(self) -> subprocess.Popen[bytes]:
        with ExitStack() as far_ends:
            channels = []
            for _ in self._shares:
                descriptors = []
                for near_ends in (self._requests, self._questions):
                    near, far = Pipe()
                    near_ends.append(near)
                    descriptors.append(far_ends.enter_context(far).fileno())
                channels.append(descriptors)
            return subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", LAUNCHER, json.dumps([list(map(str, sys.path)), channels])],
                stdin=subprocess.PIPE,
                bufsize=0,
                env=dict.fromkeys(THREAD_VARIABLES, "1") | os.environ.copy(),
                pass_fds=[descriptor for pair in channels for descriptor in pair],
                start_new_session=True,  # Ctrl-C is for the runner, which saves before it closes its envs.
            )

    def _open(self, assignment: bytes, env_indices: range) -> None:
        """Import the code in parallel, but make the envs one at a time: their constructors may not be safe to race."""
        with starting_processes(), self.exchanging():
            for connection in self._requests:
                self._send(connection, assignment)
            self._ask_all("load")
        with self.exchanging():
            spaces = []
            arguments = [(env_index, number) for number, env_index in enumerate(env_indices)]
            for share in self._shares:
                self._request(share, "make", arguments[share])
                spaces += self._answers(share)
        if any(pair != spaces[0] for pair in spaces):
            raise InputError(f'the copies of env "{self._env_id}" do not all have the same spaces')
        self.single_observation_space, self.single_action_space = spaces[0]

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        """Wrap an exchange with the envs. If it fails they are closed, since unread answers would be misread later."""
        try:
            with locating_with(self._locate):
                yield
        except BaseException:
            self._abandon()
            raise

    @staticmethod
    def _send(connection: Connection, message: bytes) -> None:
        with suppress(ConnectionError):  # Reading its answer shows why the process has ended.
            connection.send_bytes(message)

    def _answer(self, number: int) -> Any:
        self._awaited = number
        try:
            message = self._requests[number].recv_bytes()
        except (EOFError, ConnectionError):
            raise EnvCrashedError(f'the process of env "{self._env_id}" has crashed or was killed') from None
        note_answer()
        answer = pickle.loads(message)
        if isinstance(answer, Failure):
            raise answer.error
        return answer

    def _processes_of(self, envs: slice) -> list[int]:
        start, stop, _ = envs.indices(self.num_envs)
        return [number for number, share in enumerate(self._shares) if start <= share.start < stop]

    def _request(self, envs: slice, method: str, arguments: Sequence[tuple[Any, ...]]) -> None:
        """Call a method of these envs' servers, with each one's own arguments. `envs` is made of whole shares."""
        remaining = iter(arguments)
        for number in self._processes_of(envs):
            own = list(islice(remaining, self._shares[number].stop - self._shares[number].start))
            self._send(self._requests[number], pickle.dumps((method, own)))

    def _answers(self, envs: slice) -> list[Any]:
        return [answer for number in self._processes_of(envs) for answer in self._answer(number)]

    def _ask(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Send each env its request, and only then wait for the answers."""
        with self.exchanging():
            self._request(slice(0, self.num_envs), method, arguments)
            return self._answers(slice(0, self.num_envs))

    def _ask_all(self, method: str, *arguments: Any) -> list[Any]:
        return self._ask(method, [arguments] * self.num_envs)

    def _locate(self) -> str:
        """Return the line that the awaited env is executing. The watchdog's thread calls this."""
        questions = self._questions[self._awaited]
        with suppress(EOFError, OSError):
            questions.send_bytes(b"")
            if questions.poll(LOCATE_TIMEOUT_SECONDS):
                return str(questions.recv())
        return "native code"

    def reset(self, *, seed: Seeds = None, options: dict[str, Any] | None = None) -> Any:
        """Reset every env."""
        steps = self._ask("reset", [(env_seed, options) for env_seed in seed_for_each(seed, self.num_envs)])
        observations, *_, infos = joined(self.single_observation_space, steps, self._list_infos)
        return observations, infos

    def step(self, actions: Any) -> Any:
        """Step every env, or reset it if its episode has just ended."""
        steps = self._ask("step", [(action,) for action in each_action(self, actions)])
        return joined(self.single_observation_space, steps, self._list_infos)

    def send_actions(self, group: slice, actions: Any) -> None:
        """Start a group's step, with `actions` [group, ...]. Alternate with `await_observations` in `exchanging`."""
        self._request(group, "step", [(action,) for action in each_action(self, actions)])

    def await_observations(self, group: slice) -> Any:
        """Wait for a group's step, and return its observations, [group, ...]."""
        self._latest[group] = self._answers(group)
        return stacked(self.single_observation_space, [step[0] for step in self._latest[group]])

    def latest_step(self) -> Any:
        """Return what `step` would have, once the observations of every group have been awaited."""
        return joined(self.single_observation_space, self._latest, self._list_infos)

    def call(self, name: str, *arguments: Any, **options: Any) -> Sequence[Any]:
        """Call a method of each env, or read an attribute. A result that cannot be pickled comes back as None."""
        return tuple(self._ask_all("call", name, arguments, options))

    def bytes_each(self) -> int:
        """Return the largest private memory of any env's process, in bytes."""
        return int(max(self._ask_all("private_bytes")))

    def _abandon(self) -> None:
        """Tell the supervisor to end the processes, without waiting for it."""
        if self.closed:
            return
        self.closed = True
        assert self._launcher.stdin
        with suppress(OSError), self._launcher.stdin as lifeline:
            lifeline.write(b"\n")  # Closing is not enough where a fork of this process has a copy.

    def close(self, **options: Any) -> None:
        """Close the envs, and wait until their processes are gone."""
        try:
            if not self.closed:
                self._ask_all("close")
        finally:
            self._abandon()
            self._launcher.wait()
            for connection in (*self._requests, *self._questions):
                connection.close()
