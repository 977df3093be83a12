"""Defines each check of a run: what it observes, its words, and what to try.

A false alarm is worse than a miss. So a change must be large as well as clear of the noise, and a lack of progress
counts only once the run is half done.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from runsleuth.analysis.findings import advice
from runsleuth.analysis.findings.curves import STANDARD_ERRORS, Curve, Level
from runsleuth.analysis.findings.history import History, Stretch
from runsleuth.analysis.labels import number_text
from runsleuth.envs.rewards import UNATTRIBUTED
from runsleuth.runs.episodes import RANDOM, read_episodes

FEWEST_POINTS = 8  # of a training curve that is judged
FEWEST_EVALUATIONS = 3
LARGE_FALL = 0.25  # of a success rate, or as a share of a return
LOST = 2 / 3  # the share of a gain whose loss is a collapse
DOMINANT_SHARE = 0.9
LARGE_GAP = 0.4  # between two success rates
LONGEST_HORIZON = 1000  # steps, where the discount is 1


class Observation(NamedTuple):
    """What a check has seen, with its numbers and what to try."""

    message: str
    env_steps: int
    component: str | None = None


class Score(NamedTuple):
    """A curve that says how well the agent does, with its name in a message."""

    name: str
    curve: Curve
    is_rate: bool
    shares: Sequence[Curve] = ()  # of the tasks that it mixes

    def text(self, level: Level) -> str:
        """Write a level of the curve."""
        return f"{level.value:.0%}" if self.is_rate else number_text(level.value)

    def fell(self, before: Level, after: Level) -> bool:
        """Say whether the curve lost much between two levels."""
        if not self.is_rate:
            return before.exceeds(after, LARGE_FALL * abs(before.value))
        largest_error = math.sqrt(1 / before.episodes + 1 / after.episodes) / 2  # of two shares of so many episodes
        is_large = before.exceeds(after, max(LARGE_FALL, STANDARD_ERRORS * largest_error))
        return is_large and not (self.shares and self._is_due_to_mix(before, after))

    def _is_due_to_mix(self, before: Level, after: Level) -> bool:
        """Say whether a harder mix of tasks could explain a fall of the success rate.

        While the agent gets no worse, a task's count of successes shrinks no more than its share of the steps. So the
        whole count shrinks no more than the share that shrank most.
        """
        kept = min(share.at(after.env_steps).value / share.at(before.env_steps).value for share in self.shares)
        least = before.value * min(kept * before.episodes / after.episodes, 1)
        return not before._replace(value=least).exceeds(after)


def _score(stretch: Stretch) -> Score:
    """Return the success rate, or the return if the env reports no success."""
    name = "The evaluation's" if stretch.prefix else "The"
    if len(stretch.success):
        return Score(f"{name} success rate", stretch.success, is_rate=True, shares=stretch.shares)
    return Score(f"{name} return", stretch.returns, is_rate=False)


def _is_long(stretch: Stretch) -> bool:
    return len(stretch.returns) >= (FEWEST_EVALUATIONS if stretch.prefix else FEWEST_POINTS)


def _from_to(before: Level, after: Level) -> str:
    return f"from {number_text(before.value)} to {number_text(after.value)}"


def _never_succeeds(stretch: Stretch) -> bool:
    """Say whether success is rare and not growing, though the return has stopped rising."""
    success = stretch.success
    return bool(len(success)) and success.end.value < 0.1 and not success.has_risen and not stretch.returns.is_rising


def _grown_most(run: History, stretch: Stretch, since: int) -> str | None:
    """Return the named component that has added most to the return since some env steps."""
    terms = {name: curve for name, curve in stretch.components.items() if run.weights.get(name) != 0}
    name = max(terms, key=lambda name: terms[name].end.value - terms[name].at(since).value, default=UNATTRIBUTED)
    return None if name == UNATTRIBUTED else name


def _blame(run: History, stretch: Stretch, name: str | None, since: int) -> str:
    """Say how a gamed component has grown, and what to do about it."""
    if name is None:
        return "No named component explains it: split the reward with env.reward_components."
    curve = stretch.components[name]
    return (
        f'"{name}" grew most, {_from_to(curve.at(since), curve.end)} an episode. Change that term so that it cannot be '
        f"earned without doing the task, or try {advice.weight_setting(run, name, 0)}. {advice.start_again(run)}"
    )


def _makes_up(term: Curve, returns: Curve, since: int) -> bool:
    """Say whether a component has grown, and the return has lost no more than a quarter of that growth."""
    growth = term.end.value - term.at(since).value
    return term.end.exceeds(term.at(since)) and returns.at(since).value - returns.end.value < LARGE_FALL * growth


def _goals(run: History) -> Iterator[tuple[Stretch, Score]]:
    """Yield what the agent is meant to achieve, with what it was paid meanwhile: success, or the env's own return."""
    yield from ((stretch, _score(stretch)) for stretch in (run.paid, run.evaluation) if len(stretch.success))
    paid = run.current
    if len(paid.success) or paid.prefix or not run.may_pay_otherwise:
        return
    if run.weights and all(run.weights.values()) and paid.components:
        terms = [curve.values / run.weights.get(name, 1) for name, curve in paid.components.items()]
        yield paid, Score("The env's own return", replace(paid.returns, values=np.sum(terms, axis=0)), is_rate=False)
    yield paid, _score(Stretch(paid.rows, run.evaluation.prefix))


def gamed_reward(run: History) -> Iterator[Observation]:
    """The goal was lost at no cost in return, or a bonus raised the return to a plateau with the goal never reached."""
    for paid, goal in _goals(run):
        if not _is_long(paid) or len(goal.curve) < FEWEST_EVALUATIONS:
            continue
        peak, end = goal.curve.peak, goal.curve.end
        since = peak.env_steps
        before, after = paid.returns.at(since), paid.returns.end
        component = _grown_most(run, paid, since)
        is_made_up = goal.is_rate and component and _makes_up(paid.components[component], paid.returns, since)
        if goal.fell(peak, end) and (after.exceeds(before) or is_made_up):
            fall = f"{goal.name} fell from {goal.text(peak)} to {goal.text(end)}"
            verb = "rose" if after.exceeds(before) else "held, going"
            rise = f"the {'return' if goal.is_rate else 'return in training'} {verb} {_from_to(before, after)}"
            yield Observation(f"{fall} while {rise}. {_blame(run, paid, component, since)}", since, component)

    paid = run.current
    if run.is_half_done and _is_long(paid) and _never_succeeds(paid) and paid.returns.has_risen:
        base, end = paid.returns.base, paid.returns.end
        component = _grown_most(run, paid, base.env_steps)
        if component and paid.components[component].end.value > 0 and end.exceeds(base, LARGE_FALL * abs(base.value)):
            message = (
                f"The return rose {_from_to(base, end)} and levelled off, with success at {paid.success.end.value:.0%}."
            )
            yield Observation(f"{message} {_blame(run, paid, component, base.env_steps)}", end.env_steps, component)


def _share(name: str, sizes: dict[str, float]) -> float:
    return sizes[name] / sum(sizes.values()) if sizes[name] else 0.0


def _drowned_terms(run: History, dominant: str, sizes: dict[str, float]) -> Iterator[str]:
    """Describe each term that has lost out to the dominant one, and is likely to be what the user wants."""
    terms, zero = run.current.components, Level(0)
    weights = {name: abs(run.weights.get(name) or 1) for name in (*terms, *sizes)}
    largest_unweighted = max(sizes, key=lambda name: sizes[name] / weights[name])
    for name, curve in terms.items():
        if name in (dominant, UNATTRIBUTED):
            continue
        is_bonus = curve.noise and curve.values.max() > 0
        is_learned = curve.has_risen and (curve.end.exceeds(zero) or not is_bonus)
        if not is_learned and (name == largest_unweighted or (is_bonus and not terms[dominant].end.exceeds(zero))):
            yield f'"{name}" went {_from_to(curve.levels[0], curve.end)}'
        elif is_bonus and weights[dominant] > weights[name] and curve.peak.exceeds(curve.end, LOST * curve.peak.value):
            yield f'"{name}" fell {_from_to(curve.peak, curve.end)}'


def dominant_component(run: History) -> Iterator[Observation]:
    """One term is nine tenths of the reward, in size and in movement, and something else goes unlearned.

    A large term is no fault in itself, since it is often the task. So success, or another term, must be at stake.
    """
    paid, judged = run.paid, run.current
    terms = paid.components
    if not (run.is_half_done and _is_long(judged) and len(terms) > 1):
        return
    sizes = {name: float(np.abs(curve.values).mean()) for name, curve in terms.items()}
    movements = {name: float(curve.values.std()) for name, curve in terms.items()}
    name = max(sizes, key=sizes.__getitem__)
    is_large = min(_share(name, sizes), _share(name, movements)) >= DOMINANT_SHARE
    succeeds = len(judged.success) and (judged.success.peak.value >= 0.5 or judged.success.has_risen)
    if name == UNATTRIBUTED or name not in judged.components or not is_large or succeeds:
        return

    unlearned = list(_drowned_terms(run, name, sizes))
    if _never_succeeds(judged):
        unlearned.insert(0, f"success is {judged.success.end.value:.0%}")
    if unlearned:
        weight = run.weights.get(name, 1) * max(sum(sizes.values()) / sizes[name] - 1, 0.01)
        message = (
            f'"{name}" is {_share(name, sizes):.0%} of the reward and drowns the other terms: {unlearned[0]}. '
            f"Scale it down to their size, with {advice.weight_setting(run, name, weight)}. {advice.start_again(run)}"
        )
        yield Observation(message, paid.returns.end.env_steps, name)


def stuck_phase(run: History) -> Iterator[Observation]:
    """A phase before the last has taken a quarter of the run, and the run has ended or its metric has levelled off."""
    phases = run.config.get("curriculum.phases") or []
    steps = run.env_steps - run.promoted_at
    if not (run.is_half_done and 0 < len(run.phase_keys) < len(phases) and steps >= run.env_steps / 4):
        return
    metric = run.config.get("curriculum.metric") or "episode_return"
    curve = run.current.curve(metric)
    if len(curve) < FEWEST_POINTS:
        return
    sign = -1 if run.config.get("curriculum.mode") == "min" else 1
    is_improving = replace(curve, values=sign * curve.values).is_rising
    if run.is_finished or not is_improving:
        remedy = "It is still improving, so raise stop." if is_improving else "Ease promote_at, or the phase."
        message = (
            f'Phase "{run.phase}" has lasted {steps:,} steps, and "{phases[len(run.phase_keys)]["name"]}" was never '
            f"reached: {metric} is {number_text(curve.end.value)}, and promote_at is "
            f"{number_text(run.phase_keys[-1]['promote_at'])}. {remedy}"
        )
        yield Observation(message, run.env_steps)


def _untrained(run: History, score: Score) -> float:
    """Return the score of an agent that has learned nothing, as far as the run shows it."""
    curves = [score.curve, run.phases[0].returns]
    return 0.0 if score.is_rate else min(curve.base.value for curve in curves if len(curve))


def _is_lost(run: History, score: Score, before: Level, share: float) -> bool:
    """Say whether a score ends without this share of what it had gained by an earlier level."""
    floor, end = _untrained(run, score), score.curve.end
    was_learned = run.is_warm or score.is_rate or before.exceeds(before._replace(value=floor))
    return was_learned and score.fell(before, end) and before.value - end.value > share * (before.value - floor)


def collapse(run: History) -> Iterator[Observation]:
    """The score has lost most of what it had gained: since its peak in this phase, or for good since the promotion."""
    stretches = [run.current, run.paid] if run.current.prefix and len(run.paid.success) else [run.current]
    for stretch in filter(_is_long, stretches):
        score = _score(stretch)
        peak = score.curve.peak
        if _is_lost(run, score, peak, share=LOST):
            remedy = advice.lower(run, "lr")
            if not stretch.returns.at(peak.env_steps).exceeds(stretch.returns.end):
                remedy = "The return did not clearly fall with it, so pay more for success."
            message = f"{score.name} fell from a peak of {score.text(peak)} to {score.text(score.curve.end)}."
            remedy = advice.unsound_updates(run, peak.env_steps) or remedy
            yield Observation(f"{message} {remedy} {advice.start_again(run)}", peak.env_steps)

    if not _is_long(run.current):
        return
    score = _score(run.current)
    end = score.curve.end
    # Without success, returns are compared, unless the phases may weigh their components differently.
    is_comparable = score.is_rate or set(run.current.components) <= {UNATTRIBUTED}
    has_had_time = run.is_half_done and run.promoted_at <= 0.75 * run.env_steps
    if is_comparable and has_had_time and run.promoted_at and len(earlier := _score(run.phases[-2]).curve):
        is_recovering = end.exceeds(score.curve.base, (earlier.end.value - end.value) / 10)
        if _is_lost(run, score, earlier.end, share=0.8) and not is_recovering:
            message = (
                f"{score.name} fell from {score.text(earlier.end)} to {score.text(end)} after the promotion to "
                f'"{run.phase}", and is not recovering. Put an easier phase before it, or use curriculum.tasks.'
            )
            yield Observation(message, run.promoted_at)


def _largest_value(run: History) -> float:
    """Return a generous bound on the size of a discounted return, from what the episodes were paid."""
    returns = run.training.returns
    if not len(returns) or run.agents_may_compete:  # Large rewards may cancel in the agents' mean.
        return math.inf
    horizon = 1 / max(1 - run.config.get("training.gamma", 1), 1 / LONGEST_HORIZON)
    paid = np.abs(run.training.column("episode_return"))
    each_step = np.nanmax(paid / run.training.column("episode_length"), initial=0)
    temperature, entropy = (run.training.curve(f"learner/{name}").values for name in ("temperature", "entropy"))
    if len(temperature) and len(entropy):  # SAC's values include its entropy bonus.
        each_step += temperature[0] * np.abs(entropy).max()
    return float(max(np.nanmax(paid) + returns.episode_noise, each_step * horizon, 1))


def diverged(run: History) -> Iterator[Observation]:
    """One of the learner's statistics has stayed far beyond any sound size, or is no longer a number."""
    value = _largest_value(run)
    squared_error = (30 * (3 if run.config.get("training.normalize_rewards") else value)) ** 2
    slower_target = f"{advice.lower(run, 'lr', 'critic_lr', 'gamma')} Or move the target network more slowly."
    limits = {
        "q_value": (5 * value, slower_target),
        "td_loss": (squared_error, slower_target),
        "critic_loss": (squared_error, slower_target),
        "vf_loss": (squared_error, advice.smaller_updates(run, "grad_clip")),
        "approx_kl": (10, advice.smaller_updates(run, "target_kl")),
        "action_std": (20, advice.lower(run, "entropy_coeff", "lr")),
    }
    steps = run.training.column("env_steps")
    statistics = [run.training.column(name) for name in run.training.rows.column_names if name.startswith("learner/")]
    updated = np.isfinite(statistics).any(axis=0)
    for name, (limit, remedy) in limits.items():
        sizes = np.abs(run.training.column(f"learner/{name}"))
        known = np.isfinite(sizes)
        counted = known | (updated & np.maximum.accumulate(known))  # A value that is not finite is stored as null.
        is_beyond = ~(sizes[counted] <= limit)
        recent = is_beyond[-max(len(is_beyond) // 10, 3) :]
        if len(recent) >= 3 and recent.mean() > 0.5 and recent[-1]:
            last = run.training.column(f"learner/{name}")[counted][-1]
            size = f"has reached {number_text(last)}" if math.isfinite(last) else "is no longer finite"
            sound = f", where a sound run stays within {number_text(limit)}" if math.isfinite(limit) else ""
            message = f"learner/{name} {size}{sound}. {advice.unsound_updates(run) or remedy} {advice.start_again(run)}"
            yield Observation(message, int(steps[counted][is_beyond.argmax()]))


def no_learning(run: History) -> Iterator[Observation]:
    """Neither the return nor success has risen, in training or in evaluation, and the task is not already solved."""
    if run.is_warm or not run.is_half_done or run.promoted_at > run.env_steps / 5:
        return
    if np.sum(run.current.returns.env_steps > run.config.get("training.learning_starts", 0)) < FEWEST_POINTS:
        return
    stretches = [run.current, run.training, run.evaluation]
    successes = [stretch.success for stretch in stretches if len(stretch.success)]
    curves = [*successes, *(stretch.returns for stretch in stretches if len(stretch.returns))]
    if not any(curve.has_risen for curve in curves) and not any(curve.end.value >= 0.9 for curve in successes):
        returns = run.current.returns
        message = (
            f"The return went {_from_to(returns.levels[0], returns.end)}, which is no rise beyond its noise. "
            f"{advice.unsound_updates(run) or advice.no_progress(run)}"
        )
        yield Observation(message, run.env_steps)


def evaluation_gap(run: History) -> Iterator[Observation]:
    """In the last phase, the last two evaluations are both far below training.

    Where training may pay otherwise and there is no success rate, they must be no better than random actions.
    """
    evaluated = _score(Stretch(run.current.rows, run.evaluation.prefix))
    is_last_phase = len(run.phase_keys) == len(run.config.get("curriculum.phases") or [])
    if not (run.is_half_done and is_last_phase and _is_long(run.current) and len(evaluated.curve)):
        return
    trained = _score(run.current)
    step = int(evaluated.curve.env_steps[-1])
    level = trained.curve.at(step)
    best = Level(evaluated.curve.values[-2:].max())
    gap = level.value - best.value
    noise = STANDARD_ERRORS * trained.curve.episode_noise / math.sqrt(evaluated.curve.episodes[-1])
    has_learned = run.is_warm or level.exceeds(Level(_untrained(run, trained)), trained.curve.episode_noise)
    is_current = step >= 0.8 * run.env_steps and (run.is_finished or len(evaluated.curve) > 1)
    if trained.is_rate != evaluated.is_rate or not is_current:
        return
    if trained.is_rate:
        is_wide = gap > max(LARGE_GAP, noise)
    elif run.may_pay_otherwise:
        played = (read_episodes(run.trial.folder.path) or {}).get("played", {})
        random = np.array(played.get(RANDOM, {}).get("episode_return", [np.nan]), float)
        is_wide = has_learned and best.value <= random.mean() + random.std()
    else:
        half_gain = (level.value - _untrained(run, trained)) / 2
        is_wide = has_learned and gap > max(half_gain, noise) and trained.fell(level, best)
    if is_wide:
        message = f"{trained.name} is {trained.text(level)} in training, and {trained.text(best)} in evaluation."
        yield Observation(f"{message} {advice.close_the_gap(run)}", step)


class Check(NamedTuple):
    """One kind of finding. The first observation that `observe` yields is the finding."""

    observe: Callable[[History], Iterator[Observation]]
    explained_by: tuple[str, ...] = ()  # earlier kinds, beside which this one would only name a symptom
    judges_scores: bool = True  # Against opponents that learn too, a level or falling score is no fault.


CHECKS = {
    "diverged": Check(diverged, judges_scores=False),
    "gamed_reward": Check(gamed_reward),
    "dominant_component": Check(dominant_component),
    "collapse": Check(collapse, ("gamed_reward",)),
    "stuck_phase": Check(stuck_phase, judges_scores=False),
    "no_learning": Check(no_learning, ("diverged", "gamed_reward", "dominant_component", "collapse")),
    "evaluation_gap": Check(evaluation_gap, ("gamed_reward", "dominant_component")),
}
