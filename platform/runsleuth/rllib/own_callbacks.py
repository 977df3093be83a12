"""Makes the callbacks that an experiment names, and carries the numbers that they log into a run's results.

RLlib mixes a callback's numbers with hundreds of its own. So each one is logged a second time, under `OWN_METRICS`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.utils import force_tuple
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from runsleuth.environments.parts import NamedPart, find_part, make_part
from runsleuth.errors import InputError, WorkError, one_line
from runsleuth.rllib.setting_verdicts import CALLBACKS
from runsleuth.runs.folder import flattened

OWN_METRICS = "own_metrics"


class _CopyingLogger:
    """Stands in for RLlib's logger, and logs each value a second time."""

    def __init__(self, logger: MetricsLogger) -> None:
        self._logger = logger

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name)

    def __contains__(self, key: Any) -> bool:
        return key in self._logger

    def log_value(self, key: Any, value: Any, **options: Any) -> None:
        self._logger.log_value(key, value, **options)
        self._logger.log_value((OWN_METRICS, *force_tuple(key)), value, **options)

    def log_dict(self, value_dict: Any, *, key: Any = None, **options: Any) -> None:
        self._logger.log_dict(value_dict, key=key, **options)
        self._logger.log_dict(value_dict, key=(OWN_METRICS, *force_tuple(key)), **options)


def _call(hook: Callable[..., None], name: str, **arguments: Any) -> None:
    """Call one of a user's hooks. Whatever it adds to the top level of a result is kept as its own."""
    if arguments.get("metrics_logger") is not None:
        arguments["metrics_logger"] = _CopyingLogger(arguments["metrics_logger"])
    result = arguments.get("result", {})
    keys_before = set(result)
    try:
        hook(**arguments)
    except (Exception, SystemExit) as error:
        raise WorkError(f"the callback {name} failed: {one_line(error)}") from error
    added = {key: value for key, value in result.items() if key not in keys_before}
    if added:
        result[OWN_METRICS] = result.get(OWN_METRICS, {}) | added


@dataclass(frozen=True)
class NamedCallback:
    """Makes a user's callback in whichever process RLlib calls it. It holds only the name, and so pickles anywhere."""

    part: NamedPart

    def callback_class(self) -> type[RLlibCallback]:
        """Import the class."""
        found = find_part("callback", self.part["id"])
        if not (isinstance(found, type) and issubclass(found, RLlibCallback)):
            raise InputError(f'the callback "{self.part["id"]}" must be a subclass of RLlib\'s RLlibCallback')
        return found

    def __call__(self) -> RLlibCallback:
        """Return a new callback."""
        callback_class = self.callback_class()
        callback: RLlibCallback = make_part("callback", self.part)
        for name in CALLBACKS:
            if getattr(callback_class, name, None) is not getattr(RLlibCallback, name, None):
                setattr(callback, name, partial(_call, getattr(callback, name), f"{callback_class.__name__}.{name}"))
        return callback


def own_metrics(result: Mapping[str, Any]) -> dict[str, float]:
    """Return the numbers in RLlib's result that the env's `info["metrics"]` and the user's callbacks gave."""
    added = dict(result.get(OWN_METRICS, {}))
    added.pop("metrics", None)  # It is read below, whoever made it.
    sources = [result.get(ENV_RUNNER_RESULTS, {}).get(OWN_METRICS, {}), added, result.get("metrics", {})]
    values = {name: value for source in sources for name, value in flattened(source, "/").items()}
    return {name: float(value) for name, value in values.items() if isinstance(value, Real)}
