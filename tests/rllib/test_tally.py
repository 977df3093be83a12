import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runsleuth.rllib.tally import ArrayTally, EpisodeTally, Totals, pool


@given(st.integers(0, 10_000), st.lists(st.integers(1, 6), min_size=1, max_size=8))
def test_fragments_of_any_length_give_the_totals_of_going_step_by_step(seed, lengths):
    rng, envs = np.random.default_rng(seed), 3
    arrays, stepwise = ArrayTally(envs), EpisodeTally()
    playing, phase = np.ones(envs, bool), 0
    for env in range(envs):
        stepwise.begin(env, phase)
    for length in lengths:
        rewards, live, ended, infos = [], [], [], []
        for _ in range(length):
            name, value, won = rng.choice(["a", "b"]), rng.normal(size=envs) * playing, rng.random(envs) < 0.5
            over = playing & (rng.random(envs) < 0.3)
            for env in range(envs):
                if playing[env]:
                    info = {"reward_components": {name: value[env]}, "is_success": won[env]}
                    stepwise.step(env, value[env] + 1, info, over[env])
                else:
                    stepwise.begin(env, phase)
            rewards.append((value + 1) * playing)
            infos.append({"reward_components": {name: value, f"_{name}": playing}, "is_success": won})
            live.append(playing)
            ended.append(over)
            playing = ~over
        ours, expected = arrays.add(np.array(rewards), np.array(live), np.array(ended), infos, phase), stepwise.take()
        for field, value in vars(expected).items():
            got = getattr(ours, field)
            if isinstance(value, dict):
                got, value = ({key: part[key] for key in {*got, *value}} for part in (got, value))
            assert got == pytest.approx(value, abs=1e-9), field
        phase += int(rng.random() < 0.5)


def test_a_runner_with_one_episode_does_not_outweigh_a_runner_with_ninety_nine():
    pooled = pool([Totals(episodes=1, returns=1.0, components={"win": 1.0}), Totals(episodes=99)])
    assert pooled.attributed()["win"] / pooled.episodes == 0.01
