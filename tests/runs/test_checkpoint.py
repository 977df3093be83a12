import json

import numpy as np
import pytest

from runsleuth.errors import InputError
from runsleuth.runs.checkpoint import (
    STATE_FILE,
    TENSORS_FILE,
    Checkpoint,
    checkpoints_in,
    load_checkpoint,
    save_checkpoint,
)


def checkpoint(iteration):
    weights, optimizer = (
        {"policy.0.weight": np.full((2, 2), iteration, np.float32)},
        {"policy.0.weight/step": np.array(3.0)},
    )
    return Checkpoint(
        weights,
        optimizer,
        {"activation": "tanh"},
        {"iteration": iteration, "env_steps": 100 * iteration, "seconds": 1.0},
    )


def test_it_comes_back_whole_and_only_the_latest_and_the_kept_remain(tmp_path):
    best = save_checkpoint(tmp_path, checkpoint(1))
    for iteration in (2, 10):
        latest = save_checkpoint(tmp_path, checkpoint(iteration), also_keep=1)
    (latest.parent / ".000011").mkdir()  # as a crash while saving leaves it
    assert checkpoints_in(tmp_path) == [best, latest]
    np.testing.assert_equal(vars(load_checkpoint(latest)), vars(checkpoint(10)))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (TENSORS_FILE, "", "damaged"),
        (STATE_FILE, "{", "damaged"),
        (STATE_FILE, "[]", "no format version"),
        (STATE_FILE, json.dumps({"format_version": 2}), "Upgrade runsleuth"),
    ],
)
def test_damage_and_newer_formats_are_refused(tmp_path, file, content, message):
    folder = save_checkpoint(tmp_path, checkpoint(1))
    (folder / file).write_text(content)
    with pytest.raises(InputError, match=message):
        load_checkpoint(folder)
