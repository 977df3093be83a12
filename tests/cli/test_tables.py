"""The tables of scores."""

import pytest

from runsleuth.cli.output import print_scores


@pytest.mark.parametrize("agent", ["agent", "runs/" + "x" * 90])
@pytest.mark.parametrize("count", [0, 4, 30])
def test_no_heading_or_score_is_split_at_any_number_of_metrics(monkeypatch, capsys, agent, count):
    monkeypatch.setenv("COLUMNS", "80")
    metrics = {f"metrics/distance_number_{number}": 1000.5 + number for number in range(count)}
    print_scores({agent: {"episodes": 20, "episode_return": -1234.5, "episode_length": 99.0, **metrics}})
    printed = capsys.readouterr().out
    expected = {"episodes", "return", "steps", "-1234.500", *metrics, *(f"{value:.3f}" for value in metrics.values())}
    assert expected <= set(printed.split())
    assert max(map(len, printed.splitlines())) <= 80
    assert count or printed.count("\n\n") == 0
