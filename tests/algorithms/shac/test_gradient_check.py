import json

import pytest
import torch

from commands import ROOT
from runsleuth.algorithms.shac import gradient_check
from runsleuth.algorithms.shac.gradient_check import check_gradients
from runsleuth.errors import InputError
from runsleuth.experiment.loader import load_experiment
from runsleuth.experiment.preflight import preflight

SLED = f"{ROOT / 'tests' / 'sled_envs.py'}:Sled"
SOUND = [
    *("float64", "far from zero", "wall", "dry friction", "chaos", "noise", "unseeded noise", "termination"),
    *("delay", "sparse", "out of reach", "at the end", "bandit", "noisy observation", "ripples"),
]
FAULTS = {
    "numpy": r"Can't call numpy\(\) on Tensor that requires grad",
    "detached reward": "the reward has no gradient with respect to the actions",
    "rounded reward": "the reward has no gradient with respect to the actions",
    "numpy round trip": "the reward has no gradient with respect to earlier actions",
    "bonus behind effort": "the reward has no gradient with respect to earlier actions",
    "half of the reward": "the gradient of the reward .* finite differences",
    "detached observation": "the observation with respect to the same step's action is .* times that of finite",
    "one detached entry": r"Entries \[1\] of the action have none",
    "detached drag": "finite differences",
    "detached wall": "finite differences",
    "reset behind autograd": "finite differences",
    "masked square root": "most gradients are NaN",
    "detached final_obs": r'info\["final_obs"\] has no graph',
    "coupled": "one copy's actions change another's",
    "detach resets": "must return the last step's observations",
    "detach gives other units": "must return the last step's observations",
    "stale observation": r"stale graph. Have it detach seen\.$",
    "stale speed": r"stale graph. Have it detach speed\.$",
    "stale shaping": r"stale graph. Have it detach last_cost\.$",
    "stale total": r"stale graph. Have it detach total\.$",
}


@pytest.fixture(autouse=True)
def _short_search(monkeypatch):
    monkeypatch.setattr(gradient_check, "MOST_WINDOWS", 3)  # Sled's episodes end within these.


@pytest.mark.parametrize("trait", SOUND)
def test_a_sound_env_passes_and_the_callers_random_stream_is_kept(trait):
    before = torch.get_rng_state()
    check_gradients(SLED, {"trait": trait})
    assert torch.get_rng_state().equal(before)


def test_a_constant_that_rounds_small_slopes_away_refuses_nothing():
    check_gradients(f"{ROOT / 'tests' / 'linear_envs.py'}:Regulator", {"constants": [1e7], "length": 5})


@pytest.mark.parametrize(("trait", "words"), FAULTS.items(), ids=FAULTS)
def test_a_fault_is_named_in_one_line(trait, words):
    with pytest.raises(InputError, match=f'^cannot differentiate through env ".*:Sled": .*{words}') as refusal:
        check_gradients(SLED, {"trait": trait})
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("curriculum", "place"),
    [
        ({"phases": [{"name": "a", "promote_at": 0}, {"name": "b", "env": {"trait": "detached drag"}}]}, 'phase "b"'),
        ({"tasks": [{"trait": "wall"}] * 99 + [{"trait": "detached drag"}]}, "tasks.99"),
    ],
)
def test_a_fault_of_one_phase_or_task_is_refused_unless_the_check_is_off(curriculum, place, tmp_path, monkeypatch):
    monkeypatch.setattr(gradient_check, "MOST_TASKS", 2)
    file = tmp_path / "sled.yaml"
    keys = {"algorithm": "shac", "env": {"id": SLED}, "curriculum": curriculum, "stop": {"iterations": 1}}
    file.write_text(json.dumps(keys))
    with pytest.raises(InputError, match=f"in {place}: the gradient .* set training.check_gradients: false"):
        preflight(load_experiment(file))
    assert preflight(load_experiment(file, ["training.check_gradients=false"])).is_differentiable
