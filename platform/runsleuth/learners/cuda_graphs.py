"""Replays a gradient step as a CUDA graph.

A step on small networks is about a hundred kernels, and Python takes ten times as long to launch them as the GPU takes
to run them. A graph launches them all in one call.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from runsleuth.torch_private import copy_each

Tensors = dict[str, Tensor]
Step = Callable[[Tensors], Tensors]

MAX_INPUT_BYTES = 2**28  # for all the graphs of one step. Each batch size needs its own graph.


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # static buffers, filled before each replay
    outputs: Tensors  # valid only until the next replay of any graph


class CudaGraphs:
    """Captures steps on one stream and in one memory pool, so that a new graph reuses the memory of an old one."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._is_warm = False
        self._latest: torch.cuda.CUDAGraph | None = None  # The pool lives only as long as one of its graphs does.

    def replaying(self, step: Step) -> Step:
        """Return a function that runs `step` as a CUDA graph. All its inputs are [rows, ...].

        A graph repeats the kernels of one call. So `step` must never wait for the device or read from the host, and
        whatever changes between calls must be an input, or a tensor that is changed in place.
        """
        graphs: dict[tuple[int, int], _Graph] = {}

        def replay(inputs: Tensors) -> Tensors:
            if not self._is_warm:
                return self._warm_up(step, inputs)
            columns = list(inputs.values())
            size = (len(columns[0]), len(columns))  # A teacher's columns end during a run.
            if size not in graphs:
                if len(graphs) * sum(column.nbytes for column in columns) > MAX_INPUT_BYTES:
                    graphs.clear()
                graphs[size] = self._capture(step, inputs)
            captured = graphs[size]
            copy_each(captured.inputs, columns)
            captured.graph.replay()
            return {name: output.clone() for name, output in captured.outputs.items()}

        return replay

    def _warm_up(self, step: Step, inputs: Tensors) -> Tensors:
        """Run the first step eagerly, so that cuBLAS and cuDNN initialise. They cannot do that during a capture."""
        torch.cuda.synchronize(self._stream.device)
        with torch.cuda.stream(self._stream):
            outputs = step(inputs)
        self._stream.synchronize()
        self._is_warm = True
        return outputs

    def _capture(self, step: Step, inputs: Tensors) -> _Graph:
        """Record the step without running it. `torch.cuda.graph` would wait for the device and empty its cache."""
        static_inputs = {name: torch.empty_like(column) for name, column in inputs.items()}
        graph = torch.cuda.CUDAGraph()
        pool = self._latest.pool() if self._latest else None
        with torch.cuda.stream(self._stream):
            with torch.inference_mode(False):  # It makes state for the random generator, which all captures share.
                graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                outputs = step(static_inputs)
            finally:
                graph.capture_end()
        self._latest = graph
        return _Graph(graph, list(static_inputs.values()), outputs)
