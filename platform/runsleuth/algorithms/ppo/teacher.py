"""Opens an experiment's `teacher`, and tries it before launch."""

from typing import Any

from gymnasium import Space, spaces

from runsleuth.agents.baselines import RandomAgent
from runsleuth.agents.exported import FOR_TRAINING_ONLY, ranks_slates
from runsleuth.agents.stored_module import stored_module
from runsleuth.agents.teachers import TaughtEnv, TeacherConfig, vector_teacher
from runsleuth.agents.trained import TrainedAgent, open_source
from runsleuth.envs.adapter import describe_interface, first_difference
from runsleuth.envs.copies import NetworkView
from runsleuth.envs.critic_only import CRITIC_ONLY, policy_space
from runsleuth.envs.hangs import watching_env
from runsleuth.envs.numpy_views import SingleView
from runsleuth.envs.parts import blaming
from runsleuth.envs.resolver import Env
from runsleuth.envs.vector_contract import VectorEnv
from runsleuth.errors import InputError
from runsleuth.schema.experiment import Experiment


def teacher_config(experiment: Experiment, observation_space: Space[Any] | None) -> TeacherConfig:
    """Return what the runners need. A trained agent is read once, so all have the same even if it is still training."""
    keys = experiment.teacher
    assert keys
    points = keys.weight if isinstance(keys.weight, list) else [[0, keys.weight]]
    teacher = TeacherConfig(agent=keys.agent, weight=points, description={}, weights={}, graph=None)
    if keys.is_trained:
        if keys.agent.endswith(".parquet"):
            raise InputError("it must be an agent. To imitate logs, use algorithm: bc, and then init_from.")
        try:
            trained = open_source(keys.agent)
        except InputError as error:
            raise InputError(f"{str(error).rstrip('.')}. To go on without it, add --set teacher=null") from error
        if ranks_slates(trained.description):
            raise InputError(f"{keys.agent} ranks slates, and does not act in an env")
        teacher["description"], teacher["graph"] = dict(trained.description), trained.graph
        teacher["weights"] = {
            name: weight for name, weight in trained.weights.items() if not name.startswith(FOR_TRAINING_ONLY)
        }
        if trained.needs_users_code:
            model = trained.source["experiment"]["model"] if trained.source else {}  # It follows a moved project.
            teacher["description"] |= {key: model[key] for key in ("encoder", "module") if key in model}
            assert observation_space is not None
            critic_only = trained.description.get(CRITIC_ONLY, ())
            teacher["description"]["env_observation_space"] = policy_space(observation_space, critic_only)
    return teacher


def try_teacher(experiment: Experiment, env: Env, adds_mask: bool) -> None:
    """Refuse a teacher that cannot be opened, does not fit the env, or fails on its first observation."""
    if not experiment.teacher or isinstance(env.action_space, spaces.Dict | spaces.Tuple):  # PPO refuses those.
        return
    with blaming("teacher"), watching_env(experiment.env.id, experiment.workers.hang_seconds):
        teacher = teacher_config(experiment, env.observation_space)
        if not teacher["description"]:
            taught = TaughtEnv(NetworkView(env, adds_mask), teacher)
            observation, _ = taught.reset(seed=experiment.seed)
            taught.step(RandomAgent(env.action_space, experiment.seed).act(observation))
            if isinstance(env.unwrapped, SingleView) and (
                problem := vector_form_problem(experiment, env.unwrapped.envs)
            ):
                raise InputError(problem)
        elif difference := first_difference(teacher["description"], describe_interface(env)):
            raise InputError(f"{teacher['agent']} does not fit this env: {difference}")
        elif "env_observation_space" in teacher["description"]:
            stored_module(TrainedAgent(teacher["description"], teacher["weights"], source={}))


def vector_form_problem(experiment: Experiment, envs: VectorEnv) -> str | None:
    """Say why the experiment's teacher, if it has one, cannot teach on this native vector env."""
    keys = experiment.teacher
    if not keys or keys.is_trained or vector_teacher(keys.agent, envs) is not None:
        return None
    return (
        f'the baseline "{keys.agent}" cannot teach on a vector env, unless that env offers it too, '
        "with act_batch(observations) and no reset()"
    )
