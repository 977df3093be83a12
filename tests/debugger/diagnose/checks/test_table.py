import pytest

from debugger.diagnose.checks import (
    test_data,
    test_dependence,
    test_evaluation,
    test_leaks,
    test_loop,
    test_loss,
    test_phases,
    test_rates,
    test_supervision,
    test_updates,
    test_weights,
)
from runsleuth.debugger.diagnose.checks.table import CHECKS

MODULES = (test_data, test_dependence, test_loop, test_loss, test_rates, test_weights)
MODULES += (test_evaluation, test_leaks, test_phases, test_supervision, test_updates)


@pytest.mark.parametrize("relation", ["shows", "resembles"], ids=["a broken case", "a healthy look-alike"])
def test_each_check_has(relation):
    cases = [case for module in MODULES for name, case in vars(module).items() if name.startswith("test_")]
    covered = {getattr(case, relation) for case in cases if hasattr(case, relation)}
    assert sorted(covered) == sorted(check.name for check in CHECKS)
