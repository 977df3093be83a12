"""Logs in `column=value` folders read as the same rows in one file do."""

import shutil
from decimal import Decimal

import pytest

from runsleuth.errors import InputError
from runsleuth.slates.logs import Logs
from slate_logs import sorting_logs

SPLITS = ["train"] * 30 + ["validation"] * 10 + ["test"] * 20
CASES = ["a/b c", "50%=half", "007", "7", "é+ü", None, *map(str, range(100, 124))]


@pytest.fixture
def frame():
    return sorting_logs(60).assign(split=SPLITS, case=CASES * 2, _day=[1, 2, 3] * 20)


def rows_of(path, splits=("train", "validation", "test")):
    """Return each row's split, case, reward and probability, by the first feature of its state."""
    return {
        float(slates.state[row, 0]): (split, slates.group[row], slates.reward[row], slates.log_probability[row])
        for split in splits
        for slates in Logs(str(path)).in_order(split)
        for row in range(len(slates))
    }


def flat(frame, folder):
    folder.mkdir(parents=True, exist_ok=True)
    frame.to_parquet(folder / "flat.parquet")
    return folder / "flat.parquet"


@pytest.mark.parametrize(
    "columns", [["split"], ["case"], ["_day", "split", "case"], ["reward", "probability"], ["split", "_day"]]
)
def test_any_column_may_be_a_partition(tmp_path, frame, columns):
    frame.to_parquet(tmp_path / "logs", partition_cols=columns)
    assert rows_of(tmp_path / "logs") == rows_of(flat(frame, tmp_path))
    assert Logs(str(tmp_path / "logs")).survey().rows == {"train": 30, "validation": 10, "test": 20, "unseen": 0}


def test_without_a_split_the_same_cases_are_held_out_as_from_one_file(tmp_path, frame):
    frame = frame.drop(columns="split").astype({"reward": bool})
    frame.to_parquet(tmp_path / "logs", partition_cols=["case", "reward"])
    assert rows_of(tmp_path / "logs") == rows_of(flat(frame, tmp_path))
    assert rows_of(tmp_path / "logs", ["validation"])


def test_a_partition_or_a_file_that_is_named_directly_keeps_its_split(tmp_path, frame):
    frame.to_parquet(tmp_path / "logs", partition_cols=["split", "_day"])
    partition = tmp_path / "logs" / "split=test"
    [file] = (partition / "_day=1").iterdir()
    assert [len(rows_of(path, ["test"])) for path in (partition, file.parent, file)] == [20, 6, 6]
    with pytest.raises(InputError, match="no rows to train on"):
        Logs(str(partition)).survey()


def test_the_training_partition_alone_holds_some_of_its_rows_out(tmp_path, frame):
    frame.to_parquet(tmp_path / "logs", partition_cols=["split"])
    expected = rows_of(flat(frame[:30].drop(columns="split"), tmp_path))
    assert rows_of(tmp_path / "logs" / "split=train") == expected


def test_folders_above_the_data_set_say_nothing_about_its_rows(tmp_path, frame):
    assert rows_of(flat(frame, tmp_path / "split=random")) == rows_of(flat(frame, tmp_path))
    frame = frame.drop(columns="split")
    assert rows_of(flat(frame, tmp_path / "split=test" / "logs")) == rows_of(flat(frame, tmp_path))


def test_sparks_own_files_are_skipped_and_polars_repeats_the_column(tmp_path, frame):
    table = tmp_path / "logs" / "today.parquet"
    for split, rows in frame.groupby("split"):
        flat(rows, table / f"split={split}")
    shutil.copytree(table / "split=test", table / "_temporary" / "0" / "split=test")
    (table / "_SUCCESS").touch()
    (table / "split=test" / ".flat.parquet.crc").touch()
    frame[:0].drop(columns="split").to_parquet(table / "empty.parquet")
    assert Logs(str(tmp_path / "logs")).survey().rows == {"train": 30, "validation": 10, "test": 20, "unseen": 0}


def test_the_decimals_of_sql_engines_are_numbers(tmp_path, frame):
    expected = rows_of(flat(frame.assign(probability=0.25), tmp_path))
    frame = frame.assign(probability=Decimal("0.25"))
    assert rows_of(flat(frame, tmp_path)) == expected


@pytest.mark.parametrize(
    ("folder", "dropped", "message"),
    [
        ("more", ["split"], r'split=test.* has a "split", and .*more/flat\.parquet has none'),
        ("split=__HIVE_DEFAULT_PARTITION__", ["split"], 'PARTITION__.*unknown split ""'),
        ("split=tset", ["split"], 'Did you mean "test"'),
        ("split=train", [], 'says that "split" is "train", and its own column disagrees'),
        ("split=train/split=test", ["split"], '"split" two values'),
        ("split=train/reward=high", ["split", "reward"], '"reward" must hold numbers, and its folder says "high"'),
        ("split=train/reward=__HIVE_DEFAULT_PARTITION__", ["split", "reward"], '"reward", row 0: .*finite'),
    ],
)
def test_a_file_whose_folders_leave_a_doubt_is_refused(tmp_path, frame, folder, dropped, message):
    frame.to_parquet(tmp_path / "logs", partition_cols=["split"])
    flat(frame.drop(columns=dropped), tmp_path / "logs" / folder)
    with pytest.raises(InputError, match=message):
        Logs(str(tmp_path / "logs")).survey()
