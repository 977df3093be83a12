"""Networks and callbacks as users write them, sound and unsound."""

from pathlib import Path

import torch
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import nn


def own(name):
    return f"{Path(__file__)}:{name}"


class Gears(nn.Module):
    """Reads the "record" space of `toy_envs.Shapes`."""

    def __init__(self, observation_space, width=3):
        super().__init__()
        self.gears = nn.Embedding(observation_space["gear"].n, width)
        self.mix = nn.Sequential(nn.LazyLinear(6), nn.BatchNorm1d(6), nn.Dropout(0.5))
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.spare = nn.Linear(1, 1)
        self.register_buffer("attention_mask", torch.tensor([0, -torch.inf]))

    def forward(self, observations):
        return self.frozen(self.mix(torch.cat([self.gears(observations["gear"]), observations["speed"]], dim=1)))


class Witness(nn.Module):
    """Keeps what it was last shown."""

    def __init__(self, observation_space):
        super().__init__()
        self.space = observation_space

    def forward(self, observations):
        self.seen = observations
        return observations["altitude"][:, None]


class Scales(nn.Module):
    def __init__(self, observation_space):
        super().__init__()

    def forward(self, observations):
        return observations.mul_(0.5)


class Unsound(nn.Module):
    def __init__(self, observation_space, fault):
        super().__init__()
        self.fault = fault
        self.projection = torch.randn(5, 5)
        self.layer = nn.Linear(99 if fault == "width" else 4, 5)

    def forward(self, observations):
        features = self.layer(observations)
        if self.fault == "loose tensor":
            return features @ self.projection
        if self.fault == "in place":
            return features.sigmoid().mul_(2)
        return {"axes": features[:, None], "squeeze": features.squeeze(), "pair": (features, None)}[self.fault]


class Plain(TorchRLModule, ValueFunctionAPI):
    """Knows nothing of the action mask that it may be given."""

    def setup(self):
        self.trunk = nn.LazyLinear(self.model_config.get("width", 8))
        self.logits = nn.LazyLinear(self.model_config.get("logits", self.action_space.n))
        self.critic = nn.LazyLinear(1)

    def features(self, batch):
        seen = batch["obs"]
        return self.trunk(seen["observations"] if isinstance(seen, dict) else seen).tanh()

    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.logits(self.features(batch))}

    def compute_values(self, batch, embeddings=None):
        return self.critic(self.features(batch))[..., 0]


class ValuesInAColumn(Plain):
    def compute_values(self, batch, embeddings=None):
        return self.critic(self.features(batch))


class Tempered(TorchCategorical):
    pass


class OwnDistribution(Plain):
    def get_exploration_action_dist_cls(self):
        return Tempered


class NoCritic(TorchRLModule):
    pass


class Stamps(RLlibCallback):
    def __init__(self, diary=None):
        self.diary = diary

    def note(self, line):
        if self.diary:
            with open(self.diary, "a") as diary:
                print(line, file=diary)

    def on_train_result(self, *, algorithm, result, metrics_logger, **kwargs):
        result["doubled"] = 2 * torch.tensor(result["episode_return"])
        metrics_logger.log_dict({"iteration": algorithm.iteration}, window=1)
        result["remark"] = "not a number"

    def on_evaluate_end(self, *, evaluation_metrics, **kwargs):
        self.note(f"evaluated {evaluation_metrics['episode_return']}")

    def on_checkpoint_loaded(self, **kwargs):
        self.note("loaded")


class CountsEpisodes(RLlibCallback):
    def on_episode_end(self, *, episode, metrics_logger, **kwargs):
        metrics_logger.log_value(("counted", "episodes"), 1, reduce="sum")
        metrics_logger.log_dict({"length": episode.t})


class Misspelt(RLlibCallback):
    def on_train_results(self, **kwargs):
        pass


class Narrow(RLlibCallback):
    def on_train_result(self, *, result):
        pass


class Stumbles(RLlibCallback):
    def on_train_result(self, *, result, **kwargs):
        return result["no such key"]
