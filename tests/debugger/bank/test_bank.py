import json
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.model_selection import cross_val_score

from runsleuth.debugger import catalog
from runsleuth.debugger.bank.storage import BANK_FILE, METADATA_KEY, load_bank, write_bank
from runsleuth.errors import InputError


@pytest.fixture(scope="module")
def frame(bank):
    return bank.table.select(
        ["split", "cause", "bug", "oddity", "dataset", "architecture", "family", "steps", "missing"]
    ).to_pandas()


def test_the_shipped_bank_is_large_small_and_balanced(bank, frame):
    assert len(bank) >= 2500
    assert bank.path.stat().st_size < 15e6
    assert (bank.causes, bank.fixes) == (catalog.CAUSES, catalog.FIXES)
    for _, part in frame.groupby("split"):
        assert len(set(Counter(part.cause).values())) == 1
        assert (set(part.cause), set(part.bug.dropna())) == (set(catalog.CAUSES), set(catalog.CODE_BUGS))
    assert frame.oddity.notna().mean() >= 0.5
    assert set(bank.difficulty) == {1, 2, 3, 4, 5}


def test_splits_share_no_workload_and_only_unseen_is_recurrent(frame):
    assert frame.groupby(["dataset", "architecture"]).split.nunique().max() == 1
    assert ((frame.family == "recurrent") == (frame.split == "unseen")).all()


def test_workload_length_and_missing_evidence_say_little_of_the_cause(frame):
    inputs = pd.get_dummies(frame[["dataset", "architecture", "steps"]].assign(missing=frame.missing.map(",".join)))
    accuracy = cross_val_score(ExtraTreesClassifier(60, min_samples_leaf=5, random_state=0), inputs, frame.cause).mean()
    assert accuracy < 1.3 / len(catalog.CAUSES)


def test_every_broken_case_was_measured_broken_and_has_a_cure(bank):
    for index in range(0, len(bank), 7):
        case = bank.case(index)
        if case["cause"] != "healthy":
            assert case["twin_skill"] >= 0.3
            cures = [outcome for outcome in case["outcomes"].values() if outcome["recovered"]]
            assert min(cure["skill"] for cure in cures) >= 0.9 * case["twin_skill"] - 1e-4
            assert all(cure["curves"] for cure in cures)


@pytest.fixture
def small(bank, tmp_path):
    write_bank(tmp_path, [bank.case(index) for index in range(23)], bank.causes, seed=0)
    return tmp_path / BANK_FILE


def rewrite_header(path, **changes):
    table = pq.read_table(path)
    header = json.loads(table.schema.metadata[METADATA_KEY]) | changes
    pq.write_table(table.replace_schema_metadata({METADATA_KEY: json.dumps(header)}), path)


def test_a_bank_with_other_features_is_read_from_its_raw_evidence(bank, small):
    table = pq.read_table(small)
    pq.write_table(table.set_column(table.column_names.index("features"), "features", pa.array([[9.0]] * 23)), small)
    rewrite_header(small, features=["curves/retired"])
    np.testing.assert_allclose(load_bank(small).features, bank.features[:23], atol=1e-6)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "no bank at"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "damaged"),
        (flip_a_byte, "damaged"),
        (lambda path: pq.write_table(pq.read_table(path).drop_columns("cause"), path), "damaged"),
        (lambda path: pq.write_table(pa.table({"a": [1]}), path), "not a runsleuth bank"),
        (lambda path: rewrite_header(path, format_version=3), "format version 3.*Upgrade"),
    ],
)
def test_a_damaged_bank_is_refused_by_name(small, damage, message):
    load_bank(small)
    damage(small)
    with pytest.raises(InputError, match=message) as refusal:
        load_bank(small.parent)
    assert str(small) in str(refusal.value)
