"""Turns a stored case back into the recipe that repeats its run."""

from runsleuth.debugger.cases.recipe import Mismatch, Recipe, Schedule


def recipe_of(case):
    stored = case["recipe"]
    kinds = {"schedule": Schedule, "mismatch": Mismatch}
    return Recipe(**stored | {name: stored[name] and kind(**stored[name]) for name, kind in kinds.items()})
