"""Gathers the facts that the checks of `diagnose` need, by passing each training step to the observers that use it."""

from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runsleuth.debugger.evidence.facts import SequenceFacts, Task
from runsleuth.debugger.probe.batches.supervision import SupervisionReader
from runsleuth.debugger.probe.batches.targets import TokenLayout
from runsleuth.debugger.probe.dependence.tester import DependenceTester
from runsleuth.debugger.probe.hooks import ModuleCall, parameters_of
from runsleuth.debugger.probe.loss.calls import MULTICLASS, LossCall
from runsleuth.debugger.probe.loss.main_loss import MainLoss
from runsleuth.debugger.probe.loss.nonfinite import NonfiniteDetector
from runsleuth.debugger.probe.loss.reader import LossReader
from runsleuth.debugger.probe.loss.scores import ConstantBaseline, RecentPredictions
from runsleuth.debugger.probe.loss.usage import LossUsage
from runsleuth.debugger.probe.model.inventory import LayerInventory
from runsleuth.debugger.probe.recorder import ForwardPass
from runsleuth.debugger.probe.source.origins import ModuleOrigins
from runsleuth.debugger.probe.source.tracing import SourceTrace
from runsleuth.debugger.probe.task import TaskDetector

TRACED_PASSES = 2  # backward passes whose operations get source lines. A GAN's generator trains in the second
INSPECTED_PASSES = 12  # backward passes that are inspected in full. A GAN's critic may take the first ten
RECENT_BATCHES = 60  # on which the training accuracy is measured
MAX_SCORES_A_STEP = 1_000_000  # larger predictions, such as a language model's, are scored on every tenth step
MIXING_TASKS = ("contrastive", "graph", "adversarial")  # in these, rows depend on each other by design


class StepObserver:
    """This follows a script's training steps. The costly inspections run only on the first few."""

    def __init__(self, origins: ModuleOrigins, trained: Collection[int | None]) -> None:
        self.origins = origins
        self.main_loss = MainLoss()
        self.inventory = LayerInventory(self.origins, trained)
        self.losses = LossReader(self.origins)
        self.usage = LossUsage()
        self.task_detector = TaskDetector()
        self.nonfinite = NonfiniteDetector()
        self.dependence = DependenceTester(self.origins)
        self.supervision = SupervisionReader()
        self.baseline = ConstantBaseline()
        self.classes = RecentPredictions(RECENT_BATCHES)
        self.trace = SourceTrace()
        self.trains_on_one_mean = False  # the latest loss was one call's mean, with nothing added or scaled
        self.has_several_inputs = False  # apart from the targets
        self._backward_passes = 0
        self._forward_passes = 0
        self._outer_module: nn.Module | None = None
        # These four describe the current step, and are cleared by the end of its backward pass.
        self._inputs: list[Tensor] = []
        self._layout: TokenLayout | None = None
        self._loss_call: LossCall | None = None
        self._latest_inputs: list[Tensor] = []
        self._models_by_optimizer: dict[Optimizer, set[int]] = {}  # the ids of the models that ran before its steps
        self._models_in_turn: set[int] = set()

    @property
    def is_inspecting(self) -> bool:
        """Return whether the current step is one of the first `INSPECTED_PASSES`, which are inspected in full."""
        return self._backward_passes < INSPECTED_PASSES

    @property
    def _is_testing_dependence(self) -> bool:
        return self.dependence.is_due(self._backward_passes)

    def on_outer_call(self, call: ModuleCall) -> None:
        """Handle an outermost module's call."""
        self._latest_inputs = call.inputs
        self.main_loss.on_model_call(call)
        if not torch.is_grad_enabled():
            return
        self._models_in_turn.add(id(call.module))
        if self.is_inspecting:
            self.task_detector.read_call(call)
            self.supervision.on_call(call)
        if self._is_testing_dependence or self.dependence.leaks.is_due(self._backward_passes):
            self.dependence.capture(call)

    def on_new_pass(self, forward: ForwardPass) -> None:
        """Handle an outermost call that starts a new batch."""
        self._forward_passes += 1
        if forward.with_gradients:
            self._inputs = self._latest_inputs
            self.main_loss.forget()

    def on_any_module(self, module: nn.Module, inputs: list[Tensor], *, is_outermost: bool) -> None:
        """Handle a module's call at any depth, during an inspected step."""
        if is_outermost or self._outer_module is None:
            self._outer_module = module
        if self._backward_passes < TRACED_PASSES and torch.is_grad_enabled():
            self.trace.count_module_call()
        self.origins.record_call(module)
        self.task_detector.read_module(module)
        self.inventory.record_call(module, inputs, model=self._outer_module)

    def on_loss(self, call: LossCall, *, is_training: bool) -> None:
        """Handle a loss call that takes gradients. `is_training` is false if its pass may be a validation."""
        self.main_loss.add(call)
        self.nonfinite.on_loss(call)
        if is_training:
            self.usage.add(call, self._forward_passes)
        if self.is_inspecting:
            self.losses.read_call(call)

    def before_backward(self, loss: Tensor, forward: ForwardPass | None, *, step: int, inputs_are_finite: bool) -> None:
        """Inspect the step that ends in this loss, and set `forward.loss` to the step's main loss call."""
        self.trace.stop()
        call = self.main_loss.pick(loss, forward.output if forward else None)
        if forward:
            forward.loss = call
        self.trains_on_one_mean = call is not None and call.value is loss and call.reduction == "mean"
        inputs = self._inputs
        self._inputs = []
        self._latest_inputs = []
        if self.is_inspecting:
            self.has_several_inputs |= sum(not call or given is not call.target for given in inputs) > 1
            self.inventory.read_graph(
                loss, prediction=call.prediction if call else None, target=call.target if call else None
            )
            rows = len(forward.inputs) if forward else None
            self.losses.read_graph(loss, rows=rows, has_torch_loss=call is not None)
        if call and self._backward_passes == 0:
            self.losses.read_model(call.prediction)
        if self.is_inspecting or self._is_testing_dependence:
            self._layout = self.task_detector.read_batch(inputs, call, forward.output if forward else None, loss)
        if self.is_inspecting and call and call.name in MULTICLASS:
            self.supervision.add(inputs, call, self._layout)
        self._loss_call = call
        self.nonfinite.before_backward(
            loss,
            step=step,
            is_traced=self._backward_passes < TRACED_PASSES,
            inputs_are_finite=inputs_are_finite,
            weights=self.inventory.weights(),
        )
        if call:
            self.baseline.add(call)
            if call.prediction.numel() <= MAX_SCORES_A_STEP or self._backward_passes % 10 == 0:
                self.classes.add(call)

    def after_backward(self, *, is_sampled: bool) -> None:
        """Record which layers have gradients, and run the dependence tests if they are due."""
        layout = self._layout
        call = self._loss_call
        earlier_passes = self._backward_passes
        is_due = self._is_testing_dependence or self.dependence.leaks.is_due(earlier_passes)
        was_inspecting = self.is_inspecting
        self._layout = self._loss_call = None
        self._backward_passes += 1
        if was_inspecting or is_sampled:
            self.inventory.read_gradients()
        if is_due:
            self.dependence.run(earlier_passes, call, layout, rows_mix_on_purpose=self.task() in MIXING_TASKS)

    def on_optimizer(self, optimizer: Optimizer) -> None:
        """Handle an optimizer. The parameters of a model that is written without modules are seen only here."""
        if self._backward_passes == 0:
            self.trace.start()
        elif self.is_inspecting:
            for parameter in parameters_of(optimizer):
                if not isinstance(parameter, nn.Parameter):
                    self.inventory.add_tensor(parameter)

    def after_step(self, optimizer: Optimizer) -> None:
        """Handle the end of an optimizer's step."""
        self.task_detector.record_step(optimizer, self._backward_passes)
        if self.is_inspecting:
            self._models_by_optimizer.setdefault(optimizer, set()).update(self._models_in_turn)
        self._models_in_turn = set()

    def task(self) -> Task:
        """Return the kind of task, judging by the steps so far."""
        lookahead = self.dependence.lookahead
        return self.task_detector.task(
            self.losses,
            idle_passes=self._forward_passes - self._backward_passes,
            is_causal=lookahead is not None and not lookahead["found"],
            shares_models=self.task_detector.takes_turns and self._shares_models(),
        )

    def _shares_models(self) -> bool:
        """Return whether one model ran before the steps of two different optimizers, as a GAN's discriminator does."""
        turns = list(self._models_by_optimizer.values())
        return sum(map(len, turns)) > len(set().union(*turns))

    def sequences(self) -> SequenceFacts:
        """Return the target shift, the padding, the lookahead and the supervision of a token model."""
        return {
            "shift": self.task_detector.shift,
            "padding": self.task_detector.padding,
            "lookahead": self.dependence.lookahead,
            "supervision": self.supervision.facts(),
        }
