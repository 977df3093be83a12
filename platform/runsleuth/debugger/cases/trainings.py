"""This module trains the runs of one workload under the probe, each at most once."""

from dataclasses import dataclass

from runsleuth.debugger.cases.recipe import Recipe
from runsleuth.debugger.cases.skill import Skill
from runsleuth.debugger.cases.training import pretrain, train
from runsleuth.debugger.evidence.details import detailed_evidence
from runsleuth.debugger.evidence.records import Curves, Evidence
from runsleuth.debugger.probe import CurveProbe
from runsleuth.debugger.probe.script import ScriptProbe


@dataclass(frozen=True)
class Trained:
    """This is how one run went."""

    curves: Curves
    skill: Skill


class Trainings:
    """This remembers each run by its recipe. A fix often leads to a run that is known, such as another state."""

    def __init__(self) -> None:
        self._known: dict[Recipe, Trained] = {}

    def run(self, recipe: Recipe) -> Trained:
        """Return a run's curves and its skill."""
        if recipe not in self._known:
            pretrained = pretrain(recipe)
            with CurveProbe() as probe:
                judge = train(recipe, pretrained)
            self._known[recipe] = Trained(probe.curves(), judge())
        return self._known[recipe]

    def skill(self, recipe: Recipe) -> Skill:
        """Return a run's skill."""
        return self.run(recipe).skill

    def evidence(self, recipe: Recipe) -> Evidence:
        """Return all that the probe of `diagnose` sees of a run."""
        pretrained = pretrain(recipe)
        with ScriptProbe() as probe:
            train(recipe, pretrained)
        if probe.failure:
            raise probe.failure  # A bank must hold no case with gaps.
        evidence = detailed_evidence(probe.observed())
        evidence["curves"] = self.run(recipe).curves  # They are measured as those of a restart are, to compare alike.
        return evidence
