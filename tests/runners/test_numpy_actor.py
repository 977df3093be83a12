import numpy as np
import pytest
import torch
from gymnasium import spaces

from runsleuth.models.actor_critic import ActorCritic
from runsleuth.models.statistics import Moments
from runsleuth.runners.acting import ObservationBatch, sample_actions
from runsleuth.runners.numpy_actor import NumpyActor

ROWS = 16
SEEN = spaces.Box(-9, 9, (2, 3))
MASKED = spaces.Dict({"observations": SEEN, "action_mask": spaces.MultiBinary(5)})


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize(
    ("seen", "actions"), [(SEEN, spaces.Discrete(5)), (MASKED, spaces.Discrete(5)), (SEEN, spaces.Box(-1, 1, (2,)))]
)
@torch.no_grad()
def test_it_chooses_what_torch_does_from_the_same_draws(activation, normalizes, seen, actions):
    torch.manual_seed(0)
    model = {"hidden": [8, 7], "activation": activation, "normalize_observations": normalizes}
    module = ActorCritic(observation_space=seen, action_space=actions, model_config=model)
    for parameter in module.parameters():
        parameter.normal_(std=0.4)
    if normalizes:
        module.observation_moments.update(Moments.of(1 + 0.2 * torch.randn(50, 6)))
    mask = (torch.rand(ROWS, 5).argsort() < 3).numpy() if seen is MASKED else None
    batch = ObservationBatch(torch.randn(ROWS, 2, 3).numpy(), mask, nonfinite=np.zeros(ROWS, bool))

    found = NumpyActor.of(module, len(batch.observations)).sample(batch, slice(None), np.random.default_rng(0))
    torch.testing.assert_close(
        found, sample_actions(module, batch, None, np.random.default_rng(0)), atol=1e-5, rtol=1e-5
    )
    assert len(np.unique(found.actions)) > 1
