import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from runsleuth.debugger.probe.series import Curve, Samples


@given(st.integers(32, 3000))
def test_a_curve_of_any_length_keeps_a_bounded_even_outline(length):
    curve = Curve()
    for step in range(length):
        curve.add(float(step))
    values = curve.values()
    assert 16 <= len(values) <= 32
    width = values[1] - values[0]
    assert values[:-1] == list(np.arange(len(values) - 1) * width + (width - 1) / 2)
    assert length - values[-1] <= width + 1


@given(st.integers(1, 3000))
def test_samples_stay_evenly_spaced_over_the_whole_run(length):
    samples = Samples(capacity=8, stride=5)
    for step in range(length):
        if samples.due(step):
            samples.add(step)
    stride = samples.items[1] if len(samples.items) > 1 else 5
    assert samples.items == list(range(0, length, stride))
    assert len(samples.items) < 8
