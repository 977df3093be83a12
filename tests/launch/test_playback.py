"""`runsleuth play`."""

import json
import os
from unittest.mock import patch

import gymnasium
import imageio.v3 as imageio
import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from commands import DEBUGGER, ROOT
from exported_parts import part
from runsleuth.cli.app import app
from runsleuth.errors import InputError
from runsleuth.launch.evaluation import evaluate_named
from runsleuth.launch.playback import play_named


@pytest.fixture(autouse=True)
def _no_display():
    with patch.dict(os.environ):  # A recording sets SDL's variables.
        for name in ("DISPLAY", "WAYLAND_DISPLAY"):
            os.environ.pop(name, None)
        yield


def shown(agent, env_id, *overrides, **options):
    lines = []
    scores = play_named(agent, lines.append, default_env=env_id, overrides=overrides, **options)
    return scores, "\n".join(lines)


def test_an_mp4_has_each_frame_at_the_envs_rate_and_is_never_overwritten(tmp_path):
    video = tmp_path / "a clip.mp4"
    arguments = ["play", "random", "--set", f"env.id={part('Fader')}", "--episodes", "2", "--video", str(video)]
    done = CliRunner().invoke(app, [*arguments, "--json"])
    result = json.loads(done.stdout.splitlines()[-1])
    assert (result["episodes"], result["episode_return"], result["frames"]) == (2, 2, 10)
    about, *frames = imageio_ffmpeg.read_frames(str(video))
    assert (about["fps"], about["size"]) == (10, (34, 22))
    middles = [np.frombuffer(frame, np.uint8).reshape(22, 34, 3)[8, 16] for frame in frames]
    np.testing.assert_allclose(middles, [(50 * step, 0, 200) for step in range(5)] * 2, atol=12)

    before = video.read_bytes()
    again = CliRunner().invoke(app, arguments)
    assert again.exit_code == 2
    assert "exists, and is never overwritten. Choose another --video." in again.stderr
    assert video.read_bytes() == before
    assert list(tmp_path.iterdir()) == [video]


def test_a_gif_keeps_odd_sides_and_sees_through_wrappers(tmp_path):
    wrappers = "env.wrappers=[{id: 'gymnasium.wrappers:TimeLimit', config: {max_episode_steps: 3}}]"
    shown("random", part("Fader"), "fps=4", wrappers, video=str(tmp_path / "clip.gif"))
    frames = imageio.imread(tmp_path / "clip.gif", mode="RGB", index=...)
    assert frames.shape == (4, 21, 33, 3)
    assert frames[:, 20, 32].tolist() == [[50 * step, 0, 200] for step in range(4)]
    with Image.open(tmp_path / "clip.gif") as gif:
        assert gif.info["duration"] == 250


@pytest.mark.parametrize(
    ("env_id", "overrides", "name", "message"),
    [
        (DEBUGGER, [], "a.mp4", '--video needs the render_mode "rgb_array", and env ".*" has only ansi'),
        (part("Sampled"), [], "a.mp4", "has none"),
        (part("Fader"), [], "a.avi", r"--video must end in \.mp4 or \.gif"),
        (part("Fader"), ["fault=raises"], "a.mp4", "the env cannot render: RuntimeError: no OpenGL"),
        (part("Fader"), ["fault=none"], "a.gif", "must return an image of bytes, .* and gave None"),
        (part("Fader"), ["fault=grows"], "a.mp4", r"went from \(21, 33, 3\) to \(22, 33, 3\)"),
    ],
)
def test_a_video_that_cannot_be_made_gets_one_line_and_leaves_nothing(tmp_path, env_id, overrides, name, message):
    with pytest.raises(InputError, match=message):
        shown("random", env_id, *overrides, video=str(tmp_path / name))
    assert not list(tmp_path.iterdir())


def test_a_log_is_printed_once_and_a_board_at_each_step():
    scores, text = shown("rules", DEBUGGER)
    assert scores == evaluate_named("rules", episodes=1, default_env=DEBUGGER)
    assert text.count("The run\n") == 1
    assert text.count("\n> ") == scores["episode_length"]

    scores, text = shown("random", "FrozenLake-v1", seed=3)
    assert text.count("FFG") == scores["episode_length"] + 1
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi-"))  # Its first board is a line shorter.
    assert shown("random", taxi, "max_episode_steps=5")[1].count("+---------+") == 2 * 6


def test_a_window_needs_a_display_and_otherwise_the_steps_are_listed(monkeypatch, capsys):
    lines = shown("random", part("Fader"))[1].splitlines()
    assert lines[0].startswith("There is no display for the env's window")
    assert lines[1] == "reset: observation [0.0]"
    assert lines[-1] in [f"step 4: action {action}, reward 0.5, observation [4.0]" for action in (0, 1)]
    assert not capsys.readouterr().out

    monkeypatch.setenv("DISPLAY", "not used by this env")
    assert shown("random", part("Fader"))[1] == ""
    assert capsys.readouterr().out.count("drawn in a window") == 4


def test_a_ranker_has_nothing_to_show():
    with pytest.raises(InputError, match="seq2slate policy"):
        shown(str(ROOT / "tests" / "fixtures" / "ranker-format-1"), None)
