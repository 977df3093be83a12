"""Tells the platform how to check, size and build Seq2Slate."""

from runsleuth.algorithms.memory import FLOAT_BYTES, Sizes, dense_bytes
from runsleuth.algorithms.seq2slate.keys import SlateExperiment
from runsleuth.algorithms.seq2slate.log_source import LOGS, logs_path
from runsleuth.algorithms.spec import AlgorithmSpec, BatchSpec, RLlibClasses
from runsleuth.schema.data_source import EnvFacts
from runsleuth.schema.experiment import Experiment
from runsleuth.slates.logs import Logs
from runsleuth.slates.parquet import TRAIN


def _classes(experiment: Experiment, facts: EnvFacts) -> RLlibClasses:
    from runsleuth.algorithms.seq2slate.algorithm import LogRunner, Seq2Slate
    from runsleuth.algorithms.seq2slate.learner import SlateLearner, SlateModule

    model = facts.interface | experiment.model.model_dump()
    if not experiment.training.baseline:
        model["hidden"] = None
    return RLlibClasses(
        algorithm=Seq2Slate,
        runner=LogRunner,
        learner=SlateLearner,
        module=SlateModule,
        model_config=model,
        settings={"logs": logs_path(experiment), "logs_seed": experiment.seed},
    )


def _batch(experiment: Experiment, facts: EnvFacts) -> BatchSpec:
    """The driver reads each batch whole, so these sizes make `auto` choose no runner."""
    return BatchSpec(size=1, key="training.batch_size", least_for_runner=2, least_for_env=1, most_envs=1)


def _sizes(experiment: Experiment, facts: EnvFacts) -> Sizes:
    assert isinstance(experiment, SlateExperiment)
    model = experiment.model
    # An encoder layer has four square matrices for attention, and two of twice that size after it.
    layer = 8 * dense_bytes([model.width] * 2)
    survey = Logs(experiment.logs).survey()
    slates = min(experiment.training.batch_size, survey.rows[TRAIN])  # A batch never spans two epochs.
    return {
        "model.width or model.layers": model.layers * layer,
        "model.hidden": dense_bytes([*model.hidden, model.hidden[-1]]) if experiment.training.baseline else 0,
        "training.batch_size": int(slates * survey.mean_logits) * FLOAT_BYTES,
    }


SPEC = AlgorithmSpec(keys=SlateExperiment, parts=_classes, batch=_batch, sizes=_sizes, source=LOGS)
