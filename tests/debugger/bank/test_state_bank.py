"""The shipped bank of format 2, and that format."""

from collections import Counter
from itertools import combinations

import numpy as np
import pyarrow.parquet as pq
import pytest

from runsleuth.debugger import catalog
from runsleuth.debugger.bank.banks import ABSENT
from runsleuth.debugger.bank.storage import BANK_FILE, load_state_bank, write_bank
from runsleuth.debugger.bank.summary import summarize_bank
from runsleuth.debugger.cases.states import UNSEEN_PAIRS, known_faults
from runsleuth.debugger.diagnose.checks.table import CHECKS
from runsleuth.debugger.evidence.features import features
from runsleuth.errors import InputError


@pytest.fixture(scope="module")
def frame(state_bank):
    columns = ["workload", "split", "faults", "oddity", "task", "adapted", "dataset", "architecture", "family"]
    return state_bank.table.select([*columns, "skill", "twin_skill"]).to_pandas()


def test_the_shipped_bank_is_large_and_small_and_has_every_fault_of_v1(state_bank, frame):
    assert len(state_bank) >= 3000
    assert state_bank.path.stat().st_size < 25e6
    assert state_bank.causes == catalog.CAUSES + catalog.V1_CAUSES
    assert state_bank.fixes == catalog.FIXES + catalog.V1_FIXES
    faults = {fault.name for fault in known_faults()}
    assert len(faults & {check.name for check in CHECKS}) == 25
    for _, part in frame.groupby("split"):
        assert set(part.faults.explode().dropna()) == faults
        assert set(part.task) == {"classification", "regression", "next_token", "reconstruction"}
        assert part.adapted.any()
    assert frame.oddity.notna().mean() >= 0.5


def test_each_workload_has_a_state_for_every_subset_and_each_repair_removes_just_its_fault(state_bank, frame):
    for _, states in frame.groupby("workload"):
        assert Counter(states.faults.map(len)) == {0: 1, 1: 3, 2: 3, 3: 1}
        assert states.faults.map(tuple).nunique() == 8
    faults = frame.faults.map(set).tolist()
    for case, cause in zip(*np.nonzero(state_bank.repairs != ABSENT), strict=True):
        repaired = state_bank.repairs[case, cause]
        name = state_bank.bug[case] if state_bank.causes[cause] == "code_bug" else state_bank.causes[cause]
        assert faults[repaired] == faults[case] - {name} != faults[case]
        assert state_bank.workload[repaired] == state_bank.workload[case]
    assert (state_bank.fault_count == frame.faults.map(len)).all()


def test_splits_share_no_workload_and_unseen_has_its_own_family_and_pairs(frame):
    assert frame.groupby(["dataset", "architecture"]).split.nunique().max() == 1
    assert ((frame.family == "recurrent") == (frame.split == "unseen")).all()

    def pairs(part):
        return {frozenset(pair) for faults in part.faults for pair in combinations(faults, 2)}

    assert not pairs(frame[frame.split != "unseen"]) & UNSEEN_PAIRS
    assert len(pairs(frame[frame.split == "unseen"]) & UNSEEN_PAIRS) >= 8


def test_each_fault_does_harm_alone_and_has_a_cure_and_a_healthy_run_has_none(state_bank, frame):
    assert state_bank.recovered[state_bank.fault_count == 1].any(axis=1).all()
    assert not state_bank.recovered[state_bank.fault_count == 0].any()
    assert (frame.twin_skill >= 0.3).all()
    # A run that keeps its skill is broken only if its own validation flatters it, as a leak makes it.
    alone = frame[state_bank.fault_count == 1]
    kept_skill = alone[alone.skill > 0.8 * alone.twin_skill + 1e-4]
    flattering = kept_skill.faults.str[0].isin(["data_leakage", "missing_causal_mask", "wrong_label_shift"])
    assert (~flattering).sum() < 0.02 * len(alone)


def test_the_stored_features_are_those_of_the_raw_evidence(state_bank):
    """This freezes the features of v1: the shipped file holds the values that agents were trained on."""
    for index in range(0, len(state_bank), 13):
        computed = features(state_bank.case(index)["evidence"])
        np.testing.assert_allclose(list(computed.values()), state_bank.features[index], atol=1e-6)
    header = state_bank.table.schema.metadata[b"runsleuth"].decode()
    assert all(f'"{name}"' in header for name in state_bank.feature_names)


def test_a_part_of_a_bank_keeps_its_repairs_and_one_that_lacks_a_state_is_refused(state_bank, tmp_path):
    write_bank(tmp_path, [state_bank.case(index) for index in range(16, 32)], state_bank.causes, 0, bank_format=2)
    part = load_state_bank(tmp_path)
    whole = state_bank.repairs[16:32]
    np.testing.assert_array_equal(part.repairs, np.where(whole == ABSENT, ABSENT, whole - 16))
    summary = summarize_bank(part)
    assert (summary["format"], summary["workloads"], summary["faults"]) == (2, 2, {"0": 2, "1": 6, "2": 6, "3": 2})

    pq.write_table(pq.read_table(tmp_path / BANK_FILE).slice(1), tmp_path / BANK_FILE)
    with pytest.raises(InputError, match="damaged"):
        load_state_bank(tmp_path)
