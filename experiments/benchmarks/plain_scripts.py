"""What each command of everything.py stands beside: the script that one would write without runsleuth.

    python plain_scripts.py train|sweep|evaluate|export|classify SIZE

Each function imports only what it needs, works in the current folder, and has one thread, which is quickest here.
"""

import multiprocessing
import os
import sys
from typing import Any

ENV, ENVS, BATCH = "MountainCar-v0", 16, 2048
TRIAL_STEPS, LEARNING_RATES = 4096, [1e-4, 1e-2]
SAVED = "model.zip"
MOST_EVALUATION_ENVS = 50


def envs(count: int) -> Any:
    import gymnasium
    import torch
    from stable_baselines3.common.vec_env import DummyVecEnv

    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    return DummyVecEnv([lambda: gymnasium.make(ENV)] * count)


def untrained(lr: float = 3e-4, width: int = 64) -> Any:
    from stable_baselines3 import PPO

    policy = {"net_arch": [width, 64], "optimizer_kwargs": {"fused": True}}
    sizes = {"n_steps": BATCH // ENVS, "batch_size": BATCH // 4, "n_epochs": 5}
    return PPO("MlpPolicy", envs(ENVS), lr, policy_kwargs=policy, device="cpu", **sizes)


def score(model: Any, episodes: int) -> float:
    from stable_baselines3.common.evaluation import evaluate_policy

    return evaluate_policy(model, envs(min(episodes, MOST_EVALUATION_ENVS)), episodes, warn=False)[0]


def saved() -> Any:
    from stable_baselines3 import PPO

    return PPO.load(SAVED, device="cpu")


def train(steps: int, lr: float = 3e-4) -> float:
    model = untrained(lr).learn(steps)
    model.save(f"{lr}-{SAVED}")
    return score(model, episodes=20)


def sweep(trials: int) -> None:
    """Train a trial on each core, in forks of a process that has imported everything."""
    import optuna

    untrained()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler())
    asked = [study.ask() for _ in range(trials)]
    settings = [(TRIAL_STEPS, trial.suggest_float("lr", *LEARNING_RATES, log=True)) for trial in asked]
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        for trial, result in zip(asked, pool.starmap(train, settings, chunksize=1), strict=True):
            study.tell(trial, result)


def evaluate(episodes: int) -> None:
    score(saved(), episodes)


def export(_: int) -> None:
    """Use torch's older exporter, which is the quicker, and check the file's actions as runsleuth does."""
    import onnxruntime
    import torch

    policy = saved().policy
    actor = torch.nn.Sequential(policy.mlp_extractor.policy_net, policy.action_net)
    seen = torch.randn(64, *policy.observation_space.shape)
    torch.onnx.export(actor, (seen,), "model.onnx", input_names=["seen"], dynamo=False)
    [logits] = onnxruntime.InferenceSession("model.onnx").run(None, {"seen": seen.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), actor(seen))


def classify(updates: int) -> None:
    """Be a script for `diagnose` to watch."""
    import torch
    from torch import nn

    inputs = torch.randn(10_000, 20)
    labels = inputs[:, :5].argmax(dim=1)
    network = nn.Sequential(nn.Linear(20, 96), nn.ReLU(), nn.Linear(96, 5))
    optimizer = torch.optim.Adam(network.parameters())
    for rows in torch.randint(len(inputs), (updates, 100)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(inputs[rows]), labels[rows]).backward()
        optimizer.step()


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    globals()[sys.argv[1]](int(sys.argv[2]))
