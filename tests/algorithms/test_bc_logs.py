"""Logged steps, as people write them."""

import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

from runsleuth.algorithms.bc.columns import RowDecoder
from runsleuth.algorithms.bc.logs import HeldOutEpisodes, RecordFile, read_steps, unpack_logs
from runsleuth.envs.adapter import SpaceAdapter, describe_spaces, with_offered_mask
from runsleuth.errors import InputError

ROWS = 5000  # more than are read at a time
SEEN = np.random.default_rng(0).normal(size=(ROWS, 12))
CHOSEN = np.arange(ROWS) % 3
VECTOR = spaces.Box(-np.inf, np.inf, (12,))
CHOICE = spaces.Discrete(3)
NESTED = spaces.Dict(arm=spaces.Box(-9, 9, (12,)), grip=spaces.Discrete(3))


def read(path, observations=VECTOR, actions=CHOICE, masked=False):
    decoder = RowDecoder(with_offered_mask(describe_spaces(observations, actions), masked))
    return map(np.concatenate, zip(*read_steps(str(path), decoder, HeldOutEpisodes(0.1)), strict=True))


def written(folder, columns):
    path = folder / "logs.parquet"
    if any(isinstance(column, pa.Array) for column in columns.values()):
        pq.write_table(pa.table(columns), path, row_group_size=4500)
    else:
        pd.DataFrame(columns).to_parquet(path)
    return path


def spread(pattern, values=SEEN, first=0):
    return dict(sorted((pattern.format(first + index), column) for index, column in enumerate(values.T)))


@pytest.mark.parametrize(
    "columns",
    [
        {"obs": list(SEEN), "action": CHOSEN, "next_obs": list(-SEEN), "reward": None, "note": "text"},
        {"Observations": SEEN[:, None].astype(np.float32).tolist(), "Actions": list(CHOSEN[:, None])},
        {"state": pa.FixedShapeTensorArray.from_numpy_ndarray(SEEN), "action": pa.array(CHOSEN, pa.int8())},
        {"observation.state": list(SEEN), "action": CHOSEN, "observation.images.top": "a.png"},
        {"obs": list(SEEN), "state": list(-SEEN), "action": CHOSEN},
        spread("obs_{}") | {"action": CHOSEN.astype(float)},
        spread("observation[{}]") | {"action": pd.Categorical(CHOSEN)},
        spread("obs{}", first=1) | {"action_0": pd.array(CHOSEN, "Int64")},
    ],
)
def test_every_usual_layout_gives_the_same_rows(tmp_path, columns):
    records, _ = read(written(tmp_path, columns))
    assert np.array_equal(records["obs"], SEEN.astype(np.float32))
    assert np.array_equal(records["actions"], CHOSEN)


@pytest.mark.parametrize(
    ("space", "columns"),
    [
        (NESTED, {"obs": [{"grip": grip, "arm": arm} for arm, grip in zip(SEEN, CHOSEN, strict=True)]}),
        (NESTED, {"obs.arm": list(SEEN), "obs.grip": CHOSEN}),
        (NESTED, spread("observation/arm/{}") | {"observation/grip": CHOSEN}),
        (NESTED, {"arm": list(SEEN), "grip": CHOSEN}),
        (spaces.Tuple(NESTED.values()), {"obs_0": list(SEEN), "obs_1": CHOSEN}),
    ],
)
def test_observations_with_parts_are_laid_out_as_a_runner_lays_them_out(tmp_path, space, columns):
    records, _ = read(written(tmp_path, columns | {"action": CHOSEN}), space)
    assert np.array_equal(records["obs"], np.hstack([SEEN, np.eye(3)[CHOSEN]]).astype(np.float32))


def test_a_tuple_may_be_one_list(tmp_path):
    path = written(tmp_path, {"obs": [(2, 0), (0, 1)], "action": [0, 1]})
    records, _ = read(path, spaces.Tuple([CHOICE, spaces.Discrete(2)]))
    assert records["obs"].tolist() == [[0, 0, 1, 1, 0], [1, 0, 0, 0, 1]]


def test_an_image_may_be_nested_or_flat_and_not_transposed(tmp_path):
    space = spaces.Box(0, 255, (4, 2, 3), np.uint8)
    images = np.arange(48, dtype=np.uint8).reshape(2, 4, 2, 3)
    for column in (images.tolist(), list(images.reshape(2, -1))):
        records, _ = read(written(tmp_path, {"obs": column, "action": [0, 1]}), space)
        assert np.array_equal(records["obs"], images)
    transposed = pa.FixedShapeTensorArray.from_numpy_ndarray(images.transpose(0, 3, 1, 2).copy())
    with pytest.raises(InputError, match=r"row 0: the env needs the shape \[4, 2, 3\], not \[3, 4, 2\]"):
        read(written(tmp_path, {"obs": transposed, "action": [0, 1]}), space)
    with pytest.raises(InputError, match="row 0: the env needs a whole number from 0 to 255"):
        read(written(tmp_path, {"obs": (images / 255).tolist(), "action": [0, 1]}), space)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([-0.1, 2, -np.inf]), np.float32([0.1, 2, 5])),
        spaces.Box(0, 4, (2, 2), np.int32),
        spaces.MultiDiscrete([2, 5], start=[-1, 3]),
        spaces.MultiBinary(3),
    ],
)
def test_the_networks_action_leads_back_to_the_logged_one(tmp_path, space):
    space.seed(0)
    actions = np.array([space.sample() for _ in range(20)])
    records, _ = read(written(tmp_path, {"obs": list(SEEN[:20]), "action": actions.tolist()}), actions=space)
    adapter = SpaceAdapter(describe_spaces(VECTOR, space)).actions
    np.testing.assert_allclose(adapter.for_envs(records["actions"]), actions, atol=1e-6)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("obs", SEEN[0, :11], "the env needs a length of 12, not 11"),
        ("obs", None, "a list is missing"),
        ("obs", np.full(12, 1e39), "it must be a finite number"),
        ("action", None, "it must be a finite number"),
        ("action", 3, "the env needs a whole number from 0 to 2, not 3"),
        ("action", 0.5, "the env needs a whole number from 0 to 2, not 0.5"),
        ("episode", None, "the episode is missing"),
    ],
)
def test_a_row_that_does_not_fit_is_refused_by_its_number(tmp_path, column, value, message):
    columns = {"obs": list(SEEN), "action": list(CHOSEN), "episode": list(CHOSEN)}
    columns[column][4700] = value
    with pytest.raises(InputError, match=f'logs.parquet: column "{column}", row 4700: {message}'):
        read(written(tmp_path, columns))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (spread("obs_{}", SEEN[:2, :11]), '"obs_0" to "obs_10", row 0: the env needs a length of 12, not 11'),
        ({"obs": [0.5, 1]}, r"row 0: the env needs the shape \[12\], not one number"),
        ({"obs": ["[0.5 1]"] * 2}, "must hold numbers or lists of them, not (large_)?string"),
        ({"obs": list(SEEN[:2]), "observation": list(SEEN[1:3])}, '"observation" and "obs" may both be meant'),
        (spread("obs_{}0", SEEN[:2], first=1), "have a gap"),
        ({"x": [0, 1]}, 'no column "observation".* There are: x, action'),
        ({"obs": list(SEEN[:2]), "action_mask": [[1, 0, 0]] * 2}, '"action", row 1: the row\'s "action_mask" forbids'),
    ],
)
def test_so_are_columns_that_do_not(tmp_path, columns, message):
    with pytest.raises(InputError, match=message):
        read(written(tmp_path, columns | {"action": [0, 1]}), masked=True)


def test_a_box_action_may_be_on_its_bound_and_not_beyond(tmp_path):
    path = written(tmp_path, {"obs": list(SEEN[:3]), "action": [0.7, -0.7, 0.71]})
    with pytest.raises(InputError, match=r"row 2: the env needs a number from -0.7 to 0.7, not 0.71"):
        read(path, actions=spaces.Box(-0.7, 0.7, (1,)))


IN_ORDER = np.arange(ROWS) // 37
INTERLEAVED = np.arange(ROWS) % 150
ENDS = np.arange(ROWS) % 37 == 36


@pytest.mark.parametrize(
    ("marks", "episodes"),
    [
        ({"episode": INTERLEAVED}, INTERLEAVED),
        ({"eps_id": [f"run {number}" for number in INTERLEAVED]}, INTERLEAVED),
        ({"terminated": ENDS & (IN_ORDER % 2 == 0), "truncated": ENDS & (IN_ORDER % 2 == 1)}, IN_ORDER),
        ({}, np.arange(ROWS) // 200),
    ],
)
def test_about_a_tenth_of_the_episodes_is_held_out_whole(tmp_path, marks, episodes):
    _, splits = read(written(tmp_path, {"obs": list(SEEN), "action": CHOSEN} | marks))
    assert not set(episodes[splits == "train"]) & set(episodes[splits == "validation"])
    assert 0.05 < np.mean(splits == "validation") < 0.15


def test_one_of_a_few_episodes_is_held_out_whatever_their_ids(tmp_path):
    for prefix in "abcdef":
        episodes = [f"{prefix}{number}" for number in range(8)]
        _, splits = read(written(tmp_path, {"obs": list(SEEN[:8]), "action": CHOSEN[:8], "episode": episodes}))
        assert np.flatnonzero(splits == "validation").tolist() == [4]


@pytest.mark.parametrize(("ids", "held_out"), [([0], [4]), (range(6), list(range(4, 36, 6)))])
def test_an_id_holds_across_files_unless_each_counts_from_0(tmp_path, ids, held_out):
    frame = pd.DataFrame({"obs": list(SEEN[: len(ids)]), "action": 0, "episode": ids})
    for file in range(6):
        frame.to_parquet(tmp_path / f"{file}.parquet")
    assert np.flatnonzero(list(read(tmp_path))[1] == "validation").tolist() == held_out


def test_the_logs_own_split_holds_also_as_folders(tmp_path):
    named = np.array(["test", "train", "validation"])[CHOSEN]
    frame = pd.DataFrame({"obs": list(SEEN), "action": CHOSEN, "split": named})
    frame.to_parquet(tmp_path / "logs", partition_cols=["split"])
    records, splits = read(tmp_path / "logs")
    assert set(records["actions"][splits == "train"]) == {1}


def test_logs_without_rows_are_refused(tmp_path):
    with pytest.raises(InputError, match="has no rows to train on"):
        unpack_logs(str(written(tmp_path, {"obs": [], "action": []})), describe_spaces(VECTOR, CHOICE), VECTOR, 0.1)


@pytest.mark.parametrize("in_memory", [0, 2**25])
def test_records_come_back_as_they_were_added(monkeypatch, in_memory):
    monkeypatch.setattr("runsleuth.algorithms.bc.logs.IN_MEMORY_BYTES", in_memory)
    records = np.rec.fromarrays([np.arange(9.0), np.arange(9) % 2 == 0], names=["number", "is_even"])
    kept = RecordFile(records.dtype)
    kept.append(records[:4])
    kept.append(records[4:])
    columns = kept.read(np.array([8, 3, 3, 0]))
    assert (columns["number"].tolist(), columns["is_even"].tolist()) == ([8, 3, 3, 0], [True, False, False, True])


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(copies):
        table = pa.table({"obs": list(SEEN), "action": CHOSEN})
        pq.write_table(pa.concat_tables([table] * copies), tmp_path / "logs.parquet")
        decoder = RowDecoder(describe_spaces(VECTOR, CHOICE))
        kept = RecordFile(decoder.dtype)
        tracemalloc.start()
        for records, _ in read_steps(str(tmp_path / "logs.parquet"), decoder, HeldOutEpisodes(0)):
            kept.append(records)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert np.array_equal(kept.read(np.array([ROWS * copies - 1]))["obs"][0], SEEN[-1].astype(np.float32))
        return most

    assert peak(30) < 1.2 * peak(3)
