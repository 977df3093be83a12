"""Refuses a metric, a reward weight or a key of `info` that the env does not give, and lists those that it does.

An env may give a name only rarely, so random play before launch proves little. It refuses a near miss, and an env that
gives nothing of the kind. Any other name is refused at an evaluation or a resume, if the results still lack it.
"""

import json
import re
import shlex
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, NamedTuple

from runsleuth.agents.baselines import random_agent
from runsleuth.envs.hangs import watching_env
from runsleuth.envs.resolver import COMPONENTS_KEY, METRICS_KEY, SUCCESS_KEY, Env
from runsleuth.envs.rewards import NOTABLE_SHARE, SUMMANDS, UNATTRIBUTED, components_in
from runsleuth.envs.steps import PlainSteps, metric_column, plain_number
from runsleuth.envs.wrappers import blaming_layer
from runsleuth.errors import InputError
from runsleuth.runs.scores import COMPONENTS, EVALUATION, is_episode_mean, is_evaluated
from runsleuth.schema.experiment import Experiment

MAX_STEPS = 2000  # of random play
MAX_SECONDS = 1
TYPO_SIMILARITY = 0.85
SHORT_TYPO_SIMILARITY = 0.75  # that of one slip in four letters
MAX_OPTIONS_SHOWN = 3
IF_RARE = "An env that has it only now and then should give 0 otherwise."
SUCCESS = "success_rate"
REACHED = "stop.reached"
WEIGHTS = "reward_weights"
METRICS = f"{METRICS_KEY}/"

Rewards = list[tuple[float, float]]  # each step's reward, and the sum of its components


class MissingNameError(InputError):
    """The results lack something that the experiment names."""


class Missing(NamedTuple):
    """A name that was not found, which prints as the message that refuses it."""

    key: str  # of the experiment
    column: str  # of the results, which that key needs
    kind: str
    name: str  # as the env would give it
    known: Collection[str]  # the names of that kind that exist

    def nearest(self, cutoff: float = 0.6) -> str | None:
        """Return the known name that is most like this one, in either case, if any is that similar."""
        known = {name.casefold(): name for name in self.known}
        return next((known[name] for name in get_close_matches(self.name.casefold(), known, 1, cutoff)), None)

    def is_typo(self) -> bool:
        """Say whether a known name is about one slip away. `goal2` is no slip for `goal1`."""
        one_slip = (len(self.name) - 1) / max(len(self.name), 1)
        near = self.nearest(min(max(one_slip, SHORT_TYPO_SIMILARITY), TYPO_SIMILARITY))
        return near is not None and re.sub(r"\d+", "0", near) != re.sub(r"\d+", "0", self.name)

    def __str__(self) -> str:
        nearest = f' Did you mean "{near}"?' if (near := self.nearest()) else ""
        known = f"There are: {', '.join(sorted(self.known))}." if self.known else "There is none."
        return f'{self.key} needs the {self.kind} "{self.name}", which is not given.{nearest} {known}'


def _needed_columns(experiment: Experiment, phase: str | None = None) -> dict[str, str]:
    """Return the columns that the experiment names, each with its key. `phase` leaves out later phases' weights."""
    needed = {column: key for key, column in reversed(experiment.named_metrics())}
    weights = experiment.all_reward_weights()
    if phase is not None and experiment.curriculum:
        weights = weights[: 2 + [each.name for each in experiment.curriculum.phases or ()].index(phase)]
    needed |= {COMPONENTS + name: WEIGHTS for each in weights for name in each if name != UNATTRIBUTED}
    if keys := experiment.env and experiment.env.reward_components:
        names = [""] if isinstance(keys, str) else keys  # The key of a dict needs any component.
        needed = {COMPONENTS + name: "env.reward_components" for name in names} | needed
    return needed


def _remedy(experiment: Experiment, missing: Missing) -> str:
    """Say how a resume corrects a name. Where the name is a key, `--set` must replace its whole block."""
    blocks: dict[str, Mapping[str, Any]] = {missing.key: experiment.stop.reached} if missing.key == REACHED else {}
    if missing.key == WEIGHTS:
        blocks[f"env.{WEIGHTS}"] = experiment.env.reward_weights
        for kind in ("phases", "tasks"):
            for index, part in enumerate(getattr(experiment.curriculum, kind, None) or ()):
                blocks[f"curriculum.{kind}.{index}.{WEIGHTS}"] = part.reward_weights
    near = missing.nearest()
    options = []
    for key, block in blocks.items():
        wrong = [name for name in block if name == missing.name or name.removeprefix(EVALUATION) == missing.column]
        renamed = [name for name in wrong if near and name.endswith(missing.name)]
        mended = {f"{name.removesuffix(missing.name)}{near}": block[name] for name in renamed}
        mended |= {name: value for name, value in block.items() if name not in wrong}
        if wrong:
            options.append("--set " + shlex.quote(f"{key}={json.dumps(mended, ensure_ascii=False)}"))
    if 0 < len(options) <= MAX_OPTIONS_SHOWN:
        return f"To {'correct' if near else 'drop'} the name, resume with {' '.join(options)}"
    return f"Correct {missing.key} in the file{'' if options else ' or with --set'}, and add --resume."


def _under(prefix: str, columns: Collection[str]) -> set[str]:
    return {name.removeprefix(prefix) for name in columns if name.startswith(prefix)} - {UNATTRIBUTED}


@dataclass
class ReportedNames:
    """The columns and the keys of `info` that an experiment's env has given so far."""

    experiment: Experiment
    info_keys: set[str] = field(default_factory=set)
    columns: set[str] = field(default_factory=set)
    has_episodes: bool = False

    def missing(self, needed: Mapping[str, str]) -> Iterator[Missing]:
        """Yield those of the needed columns that have not come."""
        keys = self.experiment.env.reward_components if self.experiment.env else {}
        mapping = keys if isinstance(keys, dict) else {}
        components = _under(COMPONENTS, self.columns)
        for column, key in needed.items():
            if column in self.columns or (column == COMPONENTS and components):
                continue
            bare = column.removeprefix(EVALUATION)
            family, _, name = bare.partition("/")
            if bare == SUCCESS:
                yield Missing(key, bare, "key of info", SUCCESS_KEY, self.info_keys)
            elif bare == COMPONENTS or (bare.startswith(COMPONENTS) and name in mapping):
                yield Missing("env.reward_components", bare, "key of info", mapping.get(name, keys), self.info_keys)
            elif bare.startswith(COMPONENTS):
                yield Missing(key, bare, "reward component", name, mapping or components)
            elif family == METRICS_KEY:
                yield Missing(key, bare, "metric", name, _under(column.removesuffix(name), self.columns))
            else:
                yield Missing(key, bare, "column", column, self.columns - {"phase"})

    def check_row(self, row: Mapping[str, Any]) -> None:
        """Take a new row of results. If it is evaluated, raise `MissingNameError` for a name that has never come."""
        self.columns.update(row)
        self.has_episodes |= bool(row.get("episodes"))
        if is_evaluated(row):
            self._refuse_missing(row.get("phase"), f"Iteration {row['iteration']} is saved.")

    def check_stored(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Refuse a resume before it changes anything, if a run's rows have an evaluation and lack a name."""
        self.columns.update(*rows)
        # Earlier releases logged components in training alone.
        self.columns |= {EVALUATION + column for column in self.columns if column.startswith(COMPONENTS)}
        self.has_episodes = any(row.get("episodes") for row in rows)
        if evaluated := list(filter(is_evaluated, rows)):
            self._refuse_missing(evaluated[-1].get("phase"), "If it is yet to come, add --allow-changed.")

    def _refuse_missing(self, phase: str | None, note: str) -> None:
        has_learned = any(column.startswith("learner/") for column in self.columns)
        needed = {
            column: key
            for column, key in _needed_columns(self.experiment, phase).items()
            if key != "sweep.metric"  # A sweep asks only that some trial has it.
            and (self.has_episodes or not is_episode_mean(column))
            and (has_learned or not column.startswith("learner/"))
        }
        for missing in self.missing(needed):
            raise MissingNameError(f"{missing} {IF_RARE} {note} {_remedy(self.experiment, missing)}")


def _play_until_given(experiment: Experiment, env: Env, needed: Mapping[str, str]) -> tuple[ReportedNames, Rewards]:
    """Play at random for a moment, or until nothing is missing. Also return what each step paid."""
    seen = ReportedNames(experiment, columns={COMPONENTS + UNATTRIBUTED})
    agent = random_agent(env.action_space, experiment.seed)
    steps = PlainSteps(env, adds_mask=agent.takes_action_mask)
    deadline = time.monotonic() + MAX_SECONDS
    steps_taken = []
    observation, _ = steps.reset(seed=experiment.seed)
    for _ in range(MAX_STEPS):
        observation, reward, terminated, truncated, info = steps.step(agent.act(observation))
        seen.has_episodes |= terminated or truncated
        seen.info_keys.update(map(str, steps.whole_info))
        components = components_in(steps.whole_info, experiment.env.reward_components)
        terms = {f"{COMPONENTS}{name}": plain_number(term, COMPONENTS_KEY, name) for name, term in components.items()}
        seen.columns.update(terms)
        steps_taken.append((reward, sum(terms.values())))
        seen.columns.update(map(metric_column, info.get(METRICS_KEY, ())))
        seen.columns.update([SUCCESS] if SUCCESS_KEY in info else [])
        if not any(seen.missing(needed)) or time.monotonic() > deadline:
            break
        if terminated or truncated:
            observation, _ = steps.reset()
    return seen, steps_taken


def _check_terms_add_up(experiment: Experiment, rewards: Rewards) -> None:
    """Refuse to weigh a dict of terms that are not the reward's summands, such as a flag that is 1 at a crash."""
    keys = experiment.env.reward_components
    if not isinstance(keys, str) or not experiment.assumes_summands:
        return
    for reward, total in rewards:
        if abs(reward - total) > NOTABLE_SHARE * max(abs(reward), abs(total)):
            raise InputError(
                f'the terms in info["{keys}"] add up to {total:.3g} where the reward is {reward:.3g}. {SUMMANDS}'
            )


def check_before_launch(experiment: Experiment, env: Env) -> tuple[str, ...]:
    """Refuse the names that random play on the training env shows to be wrong. Return the keys that its `info` had."""
    is_evaluated_alike = not experiment.evaluation.env and experiment.evaluation.wrappers is None
    prefix = EVALUATION if is_evaluated_alike else ""
    needed = {column.removeprefix(prefix): key for column, key in _needed_columns(experiment).items()}
    needed = {column: key for column, key in needed.items() if column.startswith((SUCCESS, METRICS, COMPONENTS))}
    if not needed:
        return ()
    env_id, keys = experiment.env.id, experiment.env.reward_components
    with (
        blaming_layer("fails its first steps", f'env "{env_id}"'),
        watching_env(env_id, experiment.workers.hang_seconds),
    ):
        seen, rewards = _play_until_given(experiment, env, needed)

    has_no_components = (
        seen.has_episodes and any(reward for reward, _ in rewards) and not _under(COMPONENTS, seen.columns)
    )
    for missing in seen.missing(needed):
        is_unmapped = missing.known is keys
        lacks_components = has_no_components and missing.column.startswith(COMPONENTS)
        if is_unmapped or lacks_components or (missing.column == SUCCESS and seen.has_episodes):
            hint = " env.reward_components makes components of keys of info." if lacks_components and not keys else ""
            raise MissingNameError(f"{missing}{hint}")
        if missing.is_typo():
            raise MissingNameError(f"{missing} {IF_RARE}")
    _check_terms_add_up(experiment, rewards)
    return tuple(seen.info_keys)
