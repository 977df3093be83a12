import platform

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from runsleuth.nn import torch_private
from runsleuth.nn.dense import Dense


@given(
    widths=st.lists(st.sampled_from([1, 3, 16, 37]), min_size=2, max_size=4),
    activation=st.sampled_from(["tanh", "relu"]),
    rows=st.sampled_from([1, 64, 129]),
    strided=st.booleans(),
)
def test_outputs_and_gradients_are_those_of_plain_torch_layers(widths, activation, rows, strided):
    torch.manual_seed(0)
    dense = Dense(widths, activation, last_gain=1.0)
    for parameter in dense.parameters():
        nn.init.normal_(parameter, std=0.3)
    inputs = (torch.randn(widths[0], rows).T if strided else torch.randn(rows, widths[0])).requires_grad_()
    adjoint = torch.randn(1, widths[-1]).expand(rows, -1) / rows

    def results(network):
        outputs = network(inputs)
        return outputs, torch.autograd.grad(outputs, [inputs, *dense.parameters()], adjoint)

    torch.testing.assert_close(results(dense), results(nn.Sequential(*dense.children())), atol=1e-5, rtol=1e-5)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is used on x86 alone")
def test_the_private_kernel_is_still_there_and_is_used():
    assert torch_private.HAS_ONEDNN_LINEAR
    assert Dense([4, 16, 2], "tanh", 1.0)(torch.ones(64, 4)).grad_fn.name() == "_StackBackward"
