"""Adapts the Optuna search of `search.py` to Tune's `Searcher` interface."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from ray.tune.search import Searcher

from runsleuth.experiment.workers import env_index_count
from runsleuth.launch.sweep.admission import Admission, StatusRecorder, TrialConfig
from runsleuth.launch.sweep.search import Search, TrialOutcome
from runsleuth.runs.folder import RECORD_FILE, RESULTS_FILE, RunFolder
from runsleuth.runs.storage import mirrored
from runsleuth.runs.sweeps import PlannedTrial
from runsleuth.schema.experiment import Experiment


class TuneSearcher(Searcher):
    """Gives Tune the pending trials one by one, and asks the search for a new setting whenever they run out."""

    def __init__(self, search: Search, admission: Admission, pending: Sequence[TrialConfig]) -> None:
        super().__init__()
        self._search = search
        self._admission = admission
        self._pending = deque(pending)
        self._next_env_index = 0

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its searcher for `Tuner.restore`, which is not used here.

    def fill(self) -> bool:
        """Choose settings until a trial is pending. Return False if none is, and the search is complete."""
        while not self._pending and not self._search.is_complete:
            self._pending += self._admission.admit(self._search.choose())
        return bool(self._pending)

    def suggest(self, trial_id: str) -> Any:
        if not self.fill():
            return Searcher.FINISHED
        config = self._pending.popleft()
        indices = {config["name"]: self._next_env_index}
        self._next_env_index += env_index_count(self._admission.resolved[config["name"]])
        return {"plan": config, "first_env_indices": indices}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """Do nothing. The search reads a trial's outcome from its folder, as it must after a resume."""

    def save_to_dir(self, checkpoint_dir: str, session_str: str = "default") -> None:
        """Store nothing, where Tune would pickle the searcher."""


def resumed_search(
    experiment: Experiment, planned: Sequence[PlannedTrial], over: Sequence[RunFolder], recorder: StatusRecorder
) -> Search:
    """Return a search that has the outcomes of the trials in `over`, and gets each later one from the recorder."""
    search = Search(experiment, planned, recorder.watcher.say)

    def read_outcome(name: str) -> None:
        with mirrored(recorder.location / name, lambda file: file in (RECORD_FILE, RESULTS_FILE)) as mirror:
            search.ended(name, TrialOutcome.of(RunFolder(mirror.path)))

    for run in over:
        search.ended(run.path.name, TrialOutcome.of(run))
    recorder.on_end = read_outcome
    return search
