"""An update gets the threads that its size is worth, and they spin long only on an idle machine."""

import os
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
import torch

from commands import running, toy, wait_for
from runsleuth import threads
from runsleuth.learners.base import BaseLearner

MANY = 16
IMAGES = {"id": toy("Shapes"), "config": {"observations": "image", "actions": "choice"}}
SMALL = {"train_batch_size_per_learner": 64, "minibatch_size": 64, "num_epochs": 1}
WIDE = {"model": {"hidden": [256, 256]}, "training": SMALL}  # 2**22 multiplications


@pytest.fixture(autouse=True)
def _nothing_set(monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("keys", "variables", "expected"),
    [
        ({"training": SMALL}, {}, 1),
        (WIDE, {}, 2),
        (WIDE, {"OMP_NUM_THREADS": str(MANY)}, MANY),
        ({"training": SMALL, "env": IMAGES}, {}, MANY),
        ({"algorithm": "reinforce", "training": {"batch_size": 2}}, {}, MANY),
    ],
)
def test_an_update_has_the_threads_that_its_largest_product_is_worth(tmp_path, monkeypatch, keys, variables, expected):
    setting, seen = [MANY], []  # No real thread is started.
    for name, value in (variables | {"GOMP_SPINCOUNT": "1000"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch, "get_num_threads", lambda: setting[-1])
    monkeypatch.setattr(torch, "set_num_threads", setting.append)
    monkeypatch.setattr(BaseLearner, "report", lambda *_: seen.append(setting[-1]))
    with running(tmp_path, "CartPole-v1", **keys) as algorithm:
        algorithm.train()
    assert set(seen) == {expected}
    assert setting[-1] == MANY


def test_a_lower_number_that_the_user_has_given_torch_is_kept():
    with threads.at_most_threads(4):
        assert torch.get_num_threads() == 1


def test_a_team_larger_than_the_machine_sleeps_while_other_processes_take_the_cores(monkeypatch):
    clock = SimpleNamespace(now=0.0, own=0.0, each_core=0.0)
    fake_time = SimpleNamespace(monotonic=lambda: clock.now, process_time=lambda: clock.own)
    monkeypatch.setattr(threads, "time", fake_time)
    monkeypatch.setattr(threads, "_our_cores", lambda: [0, 1])
    monkeypatch.setattr(
        psutil, "cpu_times", lambda percpu: [SimpleNamespace(user=clock.each_core, nice=0, system=0)] * 3
    )
    spin = threads.AdaptiveSpin()

    def pass_a_second(own, others):
        clock.now, clock.own, clock.each_core = clock.now + 1, clock.own + own, clock.each_core + (own + others) / 2

    def started_by_an_update(own, others, count=2):
        before = set(os.listdir("/proc/self/task"))
        with spin.adapting(threads=count):
            pass_a_second(own, others)
        return set(os.listdir("/proc/self/task")) - before

    pass_a_second(own=0, others=2)  # The run's own runners sample between its updates.
    assert len(started_by_an_update(own=2, others=0)) < os.cpu_count()
    for calm in ({"own": 1.8, "others": 0.2}, {"own": 1, "others": 1, "count": 1}):
        team = started_by_an_update(own=1, others=1)
        assert len(team) > os.cpu_count()
        assert torch.get_num_threads() == 1
        started_by_an_update(own=1, others=1)
        time.sleep(0.01)
        assert len(team & set(os.listdir("/proc/self/task"))) > os.cpu_count()
        started_by_an_update(**calm)
        wait_for(lambda team=team: len(team - set(os.listdir("/proc/self/task"))) > os.cpu_count(), seconds=30)


@pytest.mark.skipif(not psutil.LINUX, reason="the spin is GNU OpenMP's")
def test_an_idle_algorithm_does_not_keep_the_short_spin_for_one_that_trains(tmp_path, monkeypatch):
    def keepers():
        return [thread for thread in threading.enumerate() if thread.name.startswith("runsleuth-spin")]

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(threads, "_seconds_of_others", lambda: 0.0)
    monkeypatch.setattr(threads, "LOAD_SECONDS", 0.0)
    with running(tmp_path, "CartPole-v1", **WIDE), running(tmp_path, "CartPole-v1", **WIDE) as training:
        assert keepers()
        training.train()
        wait_for(lambda: not keepers(), seconds=30)
