"""The rows of everything.py. Their envs and sizes are ones that runsleuth's speed was not tuned on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import everything_sides as sides
import plain_scripts
from everything_sides import CORES, EXPERIMENT, HERE, Side, call, command, script

SB3, CONTRIB, STOCK, PLAIN = "SB3", "sb3-contrib", "stock RLlib", "plain torch loop"
NEEDS_SB3 = ("stable_baselines3",)
OWN_ENVS = f"{HERE}/own_env_classes.py"
DIFFERENTIABLE = HERE.parent / "differentiable"
BREAKOUT = {
    "id": "ale_py:ALE/Breakout-v5",
    "config": {"frameskip": 1},
    "wrappers": [
        "gymnasium.wrappers:AtariPreprocessing",
        {"id": "gymnasium.wrappers:FrameStackObservation", "config": {"stack_size": 4}},
    ],
}


@dataclass(frozen=True)
class Row:
    input: str  # with {} for its size
    small: int  # the smaller size
    experiment: Callable[[int], dict[str, Any]] = lambda size: {}  # from which each side takes its settings
    peers: dict[str, Side] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    ours: Side = sides.runsleuth
    unit: str = "a step"  # of the work that the sides count. It is empty for a whole command or call.
    tries_threads: bool = True  # False if the peer sets its own
    turn_seconds: float = 0.3  # the least that a side works at a time


whole = partial(Row, unit="", tries_threads=False)


def ppo(env: str | dict[str, Any], envs: int, steps: int = 128, epochs: int = 5, **model: Any) -> dict[str, Any]:
    """Each env takes `steps` steps for a batch, of which an epoch makes four minibatches."""
    batch = envs * steps
    return {
        "env": {"id": env} if isinstance(env, str) else env,
        "model": {"hidden": [96, 96]} | model,
        "training": {"train_batch_size_per_learner": batch, "minibatch_size": batch // 4, "num_epochs": epochs},
        "workers": {"envs_per_runner": envs},
    }


def other(algorithm: str, env: str, envs: int = 1, **training: Any) -> dict[str, Any]:
    return {"algorithm": algorithm, "env": {"id": env}, "training": training, "workers": {"envs_per_runner": envs}}


def replay(algorithm: str, env: str, batch: int, **training: Any) -> dict[str, Any]:
    """A round has 16 updates, and an iteration 4 rounds."""
    steps = round(16 / training["updates_per_step"])
    training |= {"batch_size": batch, "steps_per_round": steps, "rounds_per_iteration": 4, "learning_starts": 1}
    return other(algorithm, env, **training) | {"model": {"hidden": [192, 192]}}


def plain_ppo(steps: int = plain_scripts.BATCH, width: int = 64) -> dict[str, Any]:
    """The experiment that plain_scripts.py gives Stable-Baselines3. It is evaluated and saved once, at its end."""
    keys = ppo(plain_scripts.ENV, plain_scripts.ENVS, plain_scripts.BATCH // plain_scripts.ENVS, hidden=[width, 64])
    once = {"every_iterations": 1000}
    return keys | {"stop": {"env_steps": steps}, "evaluation": once, "checkpoint": once}


def plain_sweep(trials: int) -> dict[str, Any]:
    space = {"training.lr": {"loguniform": plain_scripts.LEARNING_RATES}}
    return plain_ppo(plain_scripts.TRIAL_STEPS) | {"sweep": {"samples": trials, "space": space}}


ALGORITHMS = {
    "ppo": Row("{} envs of Acrobot", 4, partial(ppo, "Acrobot-v1"), {SB3: sides.sb3}, NEEDS_SB3),
    "appo": Row(
        "{} envs of Acrobot",
        4,
        lambda envs: other("appo", "Acrobot-v1", envs, train_batch_size_per_learner=64 * envs),
        {STOCK: sides.stock_appo},
        tries_threads=False,  # Its learner has a thread of its own,
        turn_seconds=2,  # and a queue that would hide a short turn's updates.
    ),
    "sac": Row(
        "MountainCarContinuous, batches of {}",
        100,
        partial(replay, "sac", "MountainCarContinuous-v0", updates_per_step=1),
        {SB3: sides.sb3},
        NEEDS_SB3,
    ),
    "dqn": Row(
        "MountainCar, batches of {}",
        50,
        partial(replay, "dqn", "MountainCar-v0", updates_per_step=0.25, epsilon=[[0, 0.1], [1, 0.1]]),
        {SB3: sides.sb3},
        NEEDS_SB3,
    ),
    "reinforce": Row(
        "{} envs of MountainCar",
        8,
        lambda envs: other("reinforce", "MountainCar-v0", envs, batch_size=envs),
        {PLAIN: sides.plain_reinforce},
    ),
    "shac": Row(
        "{} envs of TorchRL's pendulum",
        16,
        lambda envs: other("shac", f"{DIFFERENTIABLE}/torchrl_pendulum.py:Pendulum", envs),
        needs=("torchrl",),
    ),
    "bc": Row(
        "logs of Acrobot, batches of {}",
        100,
        lambda batch: other("bc", "Acrobot-v1", batch_size=batch) | {"logs": sides.LOGS},
        {PLAIN: sides.plain_cloning},
        ours=sides.after(sides.write_steps, sides.runsleuth),
        unit="a row",
    ),
    "seq2slate": Row(
        "slates of 8, batches of {}",
        100,
        lambda batch: {"algorithm": "seq2slate", "logs": sides.LOGS, "training": {"batch_size": batch}},
        ours=sides.after(sides.write_slates, sides.runsleuth),
        unit="a slate",
    ),
}

KINDS_OF_ENV = {
    "single": Row("{} envs of LunarLander", 2, partial(ppo, "LunarLander-v3"), {SB3: sides.sb3}, (*NEEDS_SB3, "Box2D")),
    "dict": Row(
        "{} envs with Dict and MultiDiscrete spaces",
        4,
        partial(ppo, f"{OWN_ENVS}:Warehouse"),
        {SB3: sides.sb3},
        NEEDS_SB3,
    ),
    "slow": Row(
        "{} envs that wait 5 ms a step",
        3,
        partial(ppo, {"id": "Acrobot-v1", "wrappers": [f"{OWN_ENVS}:Waiting"]}, steps=64),
        {f"{SB3} in subprocesses": sides.sb3_in_subprocesses},
        NEEDS_SB3,
    ),
    "vector": Row(
        "a numpy vector of {}", 50, partial(ppo, f"{OWN_ENVS}:Pucks", steps=32), {SB3: sides.sb3_on_vector}, NEEDS_SB3
    ),
    "tensor": Row(
        "{} envs of TorchRL's pendulum",
        100,
        partial(ppo, f"{DIFFERENTIABLE}/torchrl_pendulum.py:Pendulum", steps=24),
        {"rsl_rl": sides.rsl_rl},
        ("rsl_rl", "torchrl"),
    ),
    "image": Row(
        "{} envs of Breakout",
        2,
        partial(ppo, BREAKOUT, steps=16, epochs=3, encoder="nature_cnn", hidden=[]),
        {SB3: sides.sb3, f"{SB3} in subprocesses": sides.sb3_in_subprocesses},
        (*NEEDS_SB3, "ale_py", "cv2"),
    ),
    "recurrent": Row(
        "{} envs of Acrobot, an LSTM",
        2,
        partial(ppo, "Acrobot-v1", steps=64, memory="lstm", memory_size=96),
        {CONTRIB: sides.sb3},
        ("sb3_contrib",),
    ),
    "multi-agent": Row(
        "{} envs of simple_reference",
        2,
        partial(ppo, "mpe2:simple_reference_v3", steps=50),
        {"SuperSuit": sides.supersuit, "SuperSuit in subprocesses": partial(sides.supersuit, processes=CORES)},
        (*NEEDS_SB3, "supersuit", "mpe2"),
    ),
}

COMMANDS = {
    "train": whole(
        "{} steps of MountainCar",
        10_240,
        plain_ppo,
        {SB3: script("train")},
        NEEDS_SB3,
        command("train", EXPERIMENT, "--out", "{out}"),
    ),
    "sweep": whole(
        "a sweep of {}",
        2,
        plain_sweep,
        {f"Optuna over {SB3}": script("sweep")},
        (*NEEDS_SB3, "optuna"),
        command("sweep", EXPERIMENT, "--out", "{out}"),
    ),
    "evaluate": whole(
        "{} episodes of MountainCar",
        50,
        lambda _: plain_ppo(),
        {SB3: sides.after(sides.save_sb3, script("evaluate"))},
        NEEDS_SB3,
        sides.after(sides.train_run, command("evaluate", "run", "--episodes", "{size}")),
    ),
    "export": whole(
        "ONNX, a first layer of {}",
        200,
        lambda width: plain_ppo(width=width),
        {f"torch.onnx on {SB3}": sides.after(sides.save_sb3, script("export"))},
        (*NEEDS_SB3, "onnx", "onnxruntime", "onnxscript"),
        sides.after(sides.train_run, command("export", "run", "--out", "{out}.onnx", "--format", "onnx")),
    ),
    "report": whole(
        "{} runs", 20, ours=sides.after(sides.write_runs, command("report", "runs", "--out", "{out}.html"))
    ),
    "diagnose-run": whole("{} runs", 20, ours=sides.after(sides.write_runs, command("diagnose", "runs"))),
    "diagnose-script": whole(
        "a script of {} updates", 200, ours=command("diagnose", plain_scripts.__file__, "--", "classify", "{size}")
    ),
}

CALLS = {
    "python-train": whole(
        "{} steps of MountainCar",
        4096,
        plain_ppo,
        {SB3: call(plain_scripts.train)},
        NEEDS_SB3,
        call(sides.train_call),
    ),
    "python-sweep": whole(
        "a sweep of {}",
        1,
        plain_sweep,
        {f"Optuna over {SB3}": call(plain_scripts.sweep)},
        (*NEEDS_SB3, "optuna"),
        call(sides.sweep_call),
    ),
    "python-evaluate": whole(
        "{} episodes of MountainCar",
        10,
        lambda _: plain_ppo(),
        {SB3: sides.after(sides.save_sb3, call(plain_scripts.evaluate))},
        NEEDS_SB3,
        sides.after(sides.train_run, call(sides.evaluate_call)),
    ),
    "python-diagnose": whole("{} runs", 20, ours=sides.after(sides.write_runs, call(sides.diagnose_call))),
    "python-load": whole(
        "{} runs",
        20,
        peers={"Tune's ExperimentAnalysis": sides.tune_analysis},
        ours=sides.after(sides.write_runs, call(sides.load_call)),
    ),
    "python-act": Row(
        "an export with a first layer of {}",
        200,
        lambda width: plain_ppo(width=width),
        {SB3: sides.after(sides.save_sb3, sides.sb3_acting)},
        NEEDS_SB3,
        sides.after(sides.train_run, sides.export_acting),
        unit="an action",
    ),
}

ROWS = ALGORITHMS | KINDS_OF_ENV | COMMANDS | CALLS
