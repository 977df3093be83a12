"""Tries an env's gradients before launch, with random actions, and names the first fault."""

import gc
import math
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runsleuth.envs.actions import ActionAdapter
from runsleuth.envs.parts import blaming
from runsleuth.envs.random_state import keeping_random_state, seed_global_streams
from runsleuth.envs.spaces import describe
from runsleuth.envs.vector_contract import FINAL_OBSERVATIONS
from runsleuth.envs.vector_only import make_vector_env
from runsleuth.errors import InputError
from runsleuth.schema.curriculum import CurriculumKeys
from runsleuth.variables import with_variables

ENVS, STEPS = 256, 32  # of a window
MOST_WINDOWS = 32  # in which to meet a sparse reward and the end of an episode
MOST_TASKS = 8
OUTPUTS = ("the reward", "the observation", 'info["final_obs"]')
LAGS = (0, 1, 2, 4, 8, 16)  # steps from an action to the output whose slope is compared
NUDGES = (0.1, -0.1, 0.01, -0.01)  # of an action in [-1, 1]
FINE_NUDGE = 1e-4  # It often drowns in float32's rounding, so it can only clear a gradient.
TOLERANCE = 0.1  # relative
FEWEST_WRONG = 3  # so that one or two unlucky slopes refuse nothing
CUTS = "Look for detach(), .data, no_grad(), numpy() or torch.tensor()"
SKIP = "If that is on purpose, set training.check_gradients: false."


class Window(NamedTuple):
    """What an env gave, each [steps, envs]. An observation is reduced to one number, by fixed random weights."""

    rewards: Tensor
    observations: Tensor
    final_observations: Tensor
    ended: Tensor


class WindowPlayer:
    """Plays windows of actions on a vector env, repeatably. Whatever its device, actions and results are on the CPU."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self._actions = ActionAdapter(describe(env.single_action_space, actions=True))
        self._generator = torch.Generator().manual_seed(0)
        self._weights = self.uniform(math.prod(env.single_observation_space.shape))
        # A chessboard, [steps, envs]: the steps whose rewards count, where an action's own cost must be left out.
        self.counted = (torch.arange(STEPS)[:, None] + torch.arange(ENVS)) % 2 == 0
        self._starts: deque[Tensor] = deque(
            maxlen=2
        )  # Training holds what `detach_state` gave through the next window.

    def uniform(self, *shape: int) -> Tensor:
        """Draw from [-1, 1]."""
        return 2 * torch.rand(shape, generator=self._generator) - 1

    def random_actions(self) -> Tensor:
        """Draw [steps, envs, entries]. Each env has a bias, so that it travels, and a nudge stays within the bounds."""
        shape = (ENVS, *(self._actions.space.shape or ()))
        return 0.5 * self.uniform(*shape) + 0.4 * self.uniform(STEPS, *shape)

    def restart(self) -> None:
        """Go back to the same start, with the same noise to come."""
        seed_global_streams(0)
        self.env.reset(seed=0)

    def play(self, actions: Tensor) -> Window:
        """Take the actions, [steps, envs, entries], and then cut the graph as training does."""
        steps: list[Window] = []
        for action in actions.to(self.env.tensor_device):
            observations, rewards, terminated, truncated, info = self.env.step(self._actions.for_envs(action))
            seen, final = map(self._weighted, (observations, info.get(FINAL_OBSERVATIONS, observations)))
            ended = (terminated | truncated).cpu()
            if steps and steps[-1].observations.requires_grad and not final.requires_grad and ended.any():
                raise InputError(f"{OUTPUTS[2]} has no graph. Give the observations before the reset, not detached.")
            steps.append(Window(rewards.to(seen, copy=True), seen, final, ended))  # The env may reuse its buffers.
        self._starts.append(self._weighted(self.env.detach_state()))
        # Fresh noise in an observation moves it no further than a step does.
        before, last, start = steps[-2].observations, steps[-1].observations, self._starts[-1]
        if (start - last).abs().mean() > 2 * (last - before).abs().mean() and not start.allclose(last):
            raise InputError("detach_state() must return the last step's observations, and leave the state as it is.")
        return Window(*map(torch.stack, zip(*steps, strict=True)))

    def _weighted(self, observations: Tensor) -> Tensor:
        return observations.reshape(ENVS, -1).float().cpu() @ self._weights


def _gradient(values: Tensor, actions: Tensor) -> Tensor:
    """Return the gradient of the values' sum, shaped like the actions. It is 0 where no graph joins them."""
    if not values.requires_grad:
        return torch.zeros_like(actions)
    return torch.autograd.grad(values.sum(), actions, materialize_grads=True)[0]


def _attributes_with_graphs(value: object, name: str, seen: set[int]) -> Iterator[str]:
    """Yield the name of each attribute that holds a tensor with a graph, in the value or in the objects below it."""
    if id(value) in seen or isinstance(value, type | ModuleType):
        return
    seen.add(id(value))
    if isinstance(value, Tensor) and value.grad_fn:
        yield name
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _attributes_with_graphs(part, name, seen)
    else:
        for attribute, part in getattr(value, "__dict__", {}).items():
            yield from _attributes_with_graphs(part, attribute, seen)


def _check_released(actions: weakref.ref[Tensor], env: Any) -> None:
    """Refuse an env whose graph still holds the actions of the window before the latest."""
    if actions() is not None:
        gc.collect()
    if actions() is not None:
        names = ", ".join(sorted(set(_attributes_with_graphs(env.env, "", set())))) or "its whole state"
        raise InputError(f"detach_state() leaves a stale graph. Have it detach {names}.")


def _depends_on(player: WindowPlayer, plan: list[Tensor], steps: Tensor) -> bool:
    """Say whether the counted rewards change when the plan's actions are negated at these steps, [steps, envs]."""

    def rewards(windows: list[Tensor]) -> Tensor:
        player.restart()
        return torch.stack([player.play(actions).rewards[player.counted] for actions in windows])

    planned = rewards(plan)
    changed = rewards([torch.where(steps[..., None], -actions, actions) for actions in plan])
    return not planned.equal(changed) and planned.equal(rewards(plan))  # or else it is the env's unseeded noise


def _check_windows(player: WindowPlayer) -> None:
    """Play windows as training does, until a reward has had a gradient through the state and an episode has ended."""
    player.restart()
    plan: list[Tensor] = []
    earlier_actions = None
    has_graph = has_ended = False
    has_gradient = torch.zeros_like(player.counted)
    while len(plan) < 2 or (len(plan) < MOST_WINDOWS and not (has_ended and has_gradient[~player.counted].any())):
        plan.append(player.random_actions())
        actions = plan[-1].clone().requires_grad_()
        window = player.play(actions)
        if earlier_actions:
            _check_released(earlier_actions, player.env)
        earlier_actions = weakref.ref(actions)
        has_gradient |= _gradient(window.rewards[player.counted], actions).any(dim=2)
        has_graph |= window.rewards.requires_grad
        has_ended |= bool(window.ended.any())
    if has_gradient[~player.counted].any():
        return

    # A sparse reward that was never met has no gradient either. But it does not change with the actions, and passes.
    has_action_cost = bool(has_gradient.any())
    if not has_graph or _depends_on(player, plan, ~(player.counted & has_action_cost)):
        raise InputError(
            f"the reward has no gradient with respect to {'earlier' if has_action_cost else 'the'} actions, in "
            f"{len(plan) * STEPS:,} random steps. {CUTS}, a comparison or a rounding, between action and reward. "
            f"{SKIP}"
        )


def _check_slopes(player: WindowPlayer) -> None:
    """Compare the gradient with finite differences. Each env nudges one step's action, and reads one later output.

    A slope counts only if all the nudges agree on it. That leaves out kinks, chaos and unseeded noise, where finite
    differences say nothing. An error that is small beside the output's median slope is put down to rounding.
    """
    actions = player.random_actions()
    envs = torch.arange(ENVS)
    outputs = envs % len(OUTPUTS)
    lags = envs.new_tensor(LAGS)[envs // len(OUTPUTS) % len(LAGS)]
    steps = (player.uniform(ENVS).abs() * (STEPS - 1 - lags)).long()
    direction = torch.zeros_like(actions)
    direction[steps, envs] = player.uniform(*actions.shape[1:])

    def read(taken: Tensor) -> Tensor:
        player.restart()
        return torch.stack(player.play(taken)[: len(OUTPUTS)])[outputs, steps + lags, envs]

    values = read(tracked := actions.clone().requires_grad_())
    by_entry = _gradient(values, tracked)[steps, envs]
    gradients, values = (by_entry * direction[steps, envs]).sum(dim=1), values.detach()
    if gradients.isnan().sum() > ENVS / 2:
        raise InputError("most gradients are NaN. Look for a sqrt, a log or a division at 0, even in a masked branch.")
    differences = torch.stack([(read(actions + nudge * direction) - values) / nudge for nudge in NUDGES])
    slopes, spread = differences.mean(dim=0), differences.amax(dim=0) - differences.amin(dim=0)
    sizes = differences[0].abs().where(differences[0] != 0, math.nan)
    typical = torch.stack([sizes[outputs == output].nanmedian() for output in range(len(OUTPUTS))]).nan_to_num()
    errors, allowed = (gradients - slopes).abs(), spread + TOLERANCE * slopes.abs().maximum(typical[outputs])
    allowed += torch.finfo(values.dtype).eps * values.abs() / max(NUDGES)  # A large constant rounds a small slope away.
    is_wrong = (spread <= TOLERANCE * slopes.abs()) & (errors > allowed)
    if is_wrong.sum() >= FEWEST_WRONG:  # The nudges may have stepped over ripples, which a fine one follows.
        fine = (read(actions + FINE_NUDGE * direction) - read(actions - FINE_NUDGE * direction)) / (2 * FINE_NUDGE)
        is_wrong &= (fine == 0) | ((gradients - fine).abs() > errors / 2)
    if is_wrong.sum() < FEWEST_WRONG:
        return

    others = envs >= ENVS / 2
    if (read(actions - direction * ~others[:, None] / 10) != values)[others].any() and read(actions).equal(values):
        raise InputError(f"one copy's actions change another's results. Look for a mean over the copies. {SKIP}")
    env = min(envs[is_wrong].tolist(), key=lambda env: (lags[env], outputs[env]))  # the nearest to the cause
    action = f"the action {lags[env]} step(s) before" if lags[env] else "the same step's action"
    ratio = f"{gradients[env] / slopes[env] + 0:.2g} times that of" if slopes[env] else "not 0, unlike that of"
    cut = (~by_entry[lags > 0].any(dim=0)).nonzero()[:, 0].tolist()
    entries = f" Entries {cut} of the action have none through the state." if 0 < len(cut) < actions.shape[2] else ""
    raise InputError(
        f"the gradient of {OUTPUTS[outputs[env]]} with respect to {action} is {ratio} finite differences.{entries} "
        f"{CUTS} on that path. {SKIP}"
    )


def _phases(curriculum: CurriculumKeys | None) -> dict[str, dict[str, Any]]:
    """Return the arguments of `set_phase` to check, by the words for them: every phase's, or evenly spaced tasks'."""
    if curriculum is None or not any(curriculum.env_settings().values()):
        return {"": {}}
    every = [(f" in {name}", settings) for name, settings in curriculum.env_settings().items()]
    places = torch.linspace(0, len(every) - 1, MOST_TASKS if curriculum.tasks else len(every)).round()
    return dict(every[int(place)] for place in places)


def check_gradients(env_id: str, settings: Mapping[str, Any], curriculum: CurriculumKeys | None = None) -> None:
    """Raise `InputError` for an env whose gradients are missing or wrong, or whose `detach_state` is."""
    with keeping_random_state(env_id), closing(make_vector_env(env_id, settings, ENVS)) as env, torch.enable_grad():
        for words, phase in _phases(curriculum).items():
            with blaming(f'cannot differentiate through env "{env_id}"{words}'):
                if phase:
                    env.set_phase(**with_variables(phase))
                player = WindowPlayer(env)
                _check_windows(player)
                _check_slopes(player)
