"""Lists the keys that the experiment file has gained since its first release, so that older runs compare with newer.

A test compares this table with the schema, and names any key that is missing here.
"""

from typing import Any

# By dotted key, the value that says how a run behaved before the key existed.
ADDED_KEYS: dict[str, Any] = {
    "env.wrappers": [],
    "evaluation.wrappers": None,
    "evaluation.metric": None,
    "evaluation.mode": "max",
    "callbacks": [],
    "init_from": None,
    "policies": None,
    "teacher": None,
    "curriculum.metric": "episode_return",
    "curriculum.mode": "max",
    "curriculum.tasks": None,
    "model.encoder": None,
    "model.memory": None,
    "model.memory_size": 128,
    "model.module": None,
    "model.critic_only": [],
    "model.log_std_init": 0.0,
    "model.initialization": "orthogonal",
    "training.target_kl": None,
    "training.vf_clip_range": None,
    "training.adam_epsilon": 1e-8,
    "training.standardize_advantages": "batch",
    "training.max_seq_len": None,
}
