"""Takes an env's first steps before launch. If they fail, it finds the wrapper at fault, or else names the env."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from runsleuth.agents.baselines import random_agent
from runsleuth.algorithms.spec import MAX_LOOPED_ENVS
from runsleuth.envs.adapter import SpaceAdapter, describe_interface
from runsleuth.envs.batches import AutoresetEnv
from runsleuth.envs.copies import NetworkView
from runsleuth.envs.hangs import EnvHungError, watching_env
from runsleuth.envs.mask_order import mask_order_problem
from runsleuth.envs.masks import MaskError
from runsleuth.envs.parallel_view import is_multi_agent
from runsleuth.envs.parts import blaming
from runsleuth.envs.random_state import state_of_shared_streams
from runsleuth.envs.resolver import Env, make_env
from runsleuth.envs.spaces import is_masked
from runsleuth.envs.steps import PlainSteps
from runsleuth.envs.timing import FAST_SECONDS, StepTime, time_slow_step
from runsleuth.envs.wrappers import blaming_layer
from runsleuth.errors import InputError
from runsleuth.schema.experiment import Experiment
from runsleuth.schema.fields import AUTO

PROBLEM = "fails its first reset and step"


class FirstSteps(NamedTuple):
    """What an env's first steps have shown."""

    slow_step: StepTime | None = None  # None for a fast env, or where `auto` has no choice to make
    offers_mask: bool = False  # whether the env gives an action mask outside its observation
    mask_problem: str | None = None  # why that mask cannot be used


class _StepsFailedError(Exception):
    """The first steps have failed with `error`, and the layer at fault is not known yet."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _RandomPlayer:
    """Resets and steps an env as a runner would."""

    def __init__(self, view: PlainSteps, seed: int) -> None:
        self._env = AutoresetEnv(view)
        self._agent = random_agent(view.action_space, seed)
        self._observation, *_ = self._env.reset(seed, options=None)

    def timed_step(self) -> StepTime:
        action = self._agent.act(self._observation)
        cpu_before = time.process_time()
        wall_before = time.perf_counter()
        self._observation, _, terminated, truncated, _ = self._env.step(action)
        taken = StepTime(wall=time.perf_counter() - wall_before, cpu=time.process_time() - cpu_before)
        if terminated or truncated:
            self._observation, *_ = self._env.reset(seed=None, options=None)
        return taken


def try_steps(experiment: Experiment, env: Env) -> FirstSteps:
    """Reset and step the env, and time it if it may need subprocesses. Call it inside `finding_faulty_layer`."""
    env_keys = experiment.env
    slow_step = None
    try:
        with watching_env(env_keys.id, experiment.workers.hang_seconds):
            view = PlainSteps(env) if is_multi_agent(env) else NetworkView(env, adds_mask=True)
            streams = state_of_shared_streams(env_keys.id)
            player = _RandomPlayer(view, experiment.seed)
            envs = experiment.workers.envs_per_runner
            if env_keys.vectorization in (AUTO, "async") and envs != 1:
                slow_step = time_slow_step(player.timed_step, MAX_LOOPED_ENVS if envs == AUTO else int(envs))
                if slow_step and state_of_shared_streams(env_keys.id) != streams:
                    slow_step = slow_step._replace(shares_streams=True) if slow_step.wall >= FAST_SECONDS else None
            else:
                player.timed_step()
            offers_mask = bool(view.offered_mask and view.offered_mask.was_given)
            has_mask = offers_mask or is_masked(env.observation_space)
            mask_problem = mask_order_problem(env, experiment.seed) if has_mask else None
    except MaskError as error:
        return FirstSteps(mask_problem=str(error))
    except Exception as error:
        raise _StepsFailedError(error) from error
    return FirstSteps(slow_step, offers_mask, mask_problem)


def _has_trainable_spaces(env: Env) -> bool:
    try:
        SpaceAdapter(describe_interface(env))
    except Exception:
        return False
    return True


def _error_inside(experiment: Experiment, wrapper_count: int, env_index: int) -> Exception | None:
    """Return the error of the first steps with only the innermost wrappers, or None if there is none."""
    env_keys = experiment.env
    with make_env(env_keys.id, env_keys.config, env_index, env_keys.named_wrappers[:wrapper_count]) as env:
        try:
            if _has_trainable_spaces(env):
                try_steps(experiment, env)
                return None
            # An outer wrapper makes these spaces trainable, so check only that the env follows Gymnasium's API.
            with watching_env(env_keys.id, experiment.workers.hang_seconds):
                _observation, _info = env.reset(seed=experiment.seed, options=None)
                env.action_space.seed(experiment.seed)
                _observation, _reward, _terminated, _truncated, _info = env.step(env.action_space.sample())
        except _StepsFailedError as failure:
            return failure.error
        except Exception as error:
            return error
    return None


def _faulty_layer(experiment: Experiment, env_index: int, error: Exception) -> tuple[str, Exception]:
    """Return the name of the layer at fault, and its own error.

    Wrappers are taken off from the outside until the steps work, since one may mend a fault of the layer inside it.
    """
    wrappers = experiment.env.named_wrappers
    for count in reversed(range(len(wrappers))):
        inner_error = _error_inside(experiment, count, env_index)
        if inner_error is None:
            return f'the wrapper "{wrappers[count]["id"]}"', error
        error = inner_error
    return f'env "{experiment.env.id}"', error


@contextmanager
def finding_faulty_layer(experiment: Experiment, env_index: int) -> Iterator[None]:
    """Report a failure of `try_steps` as bad input. The block must close its env, since others are then opened."""
    try:
        yield
    except _StepsFailedError as failure:
        env_keys = experiment.env
        if not isinstance(failure.error, EnvHungError):  # Each further try would hang for as long.
            try:
                subject, error = _faulty_layer(experiment, env_index, failure.error)
            except InputError:
                pass  # The env cannot be made a second time, so the traceback is all there is to go by.
            else:
                with blaming(f"{subject} {PROBLEM}"):
                    raise error from error.__cause__
        subject = f'env "{env_keys.id}" inside its wrappers' if env_keys.wrappers else f'env "{env_keys.id}"'
        with blaming_layer(PROBLEM, subject):
            raise failure.error from failure.error.__cause__
