"""Probes a user's script. Besides the env's evidence, it reports the facts that `diagnose` checks, with their lines."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from runsleuth.debugger.evidence.facts import Dependence, HeldOut, Line, Observed
from runsleuth.debugger.evidence.records import Evidence
from runsleuth.debugger.probe.batches.held_out import CLEAN, CallSite, HeldOutTracker
from runsleuth.debugger.probe.batches.order import BatchOrder
from runsleuth.debugger.probe.batches.rows import TrainingRows
from runsleuth.debugger.probe.figures.audit import FigureAudit
from runsleuth.debugger.probe.figures.printed import reading_output
from runsleuth.debugger.probe.hooks import Arguments, Keywords, ModuleCall, has_parameters, parameters_of
from runsleuth.debugger.probe.loss.calls import REGRESSION, LossCall, best_constant_prediction, loss_from_comparison
from runsleuth.debugger.probe.model.layers import BATCHNORMS, has_values
from runsleuth.debugger.probe.model.loads import LoadTracker
from runsleuth.debugger.probe.optimization.schedules import Schedules
from runsleuth.debugger.probe.optimization.updates import UpdateTracker
from runsleuth.debugger.probe.recorder import ForwardPass, Probe
from runsleuth.debugger.probe.source.frames import calling_line, definition_of
from runsleuth.debugger.probe.source.origins import ModuleOrigins
from runsleuth.debugger.probe.step_observer import StepObserver

MIN_PHASE_PASSES = 20  # a shorter phase could not be judged, so it becomes part of the next
MIN_UNUSED_LOSSES = 20  # with no backward pass, to show that a script was meant to train
UNRELATED = 0.3  # a cosine between two models' weights
MAX_PHASES = 8  # the last one holds the rest of the run
MAX_FOLLOWED_OPTIMIZERS = 4
WHOLE_MODEL = 0.9  # a submodule with this share of the weights is the model, inside a wrapper
OTHER_UNITS = 4  # a ratio of the losses of a constant guess, on validation's targets and on training's


class ScriptProbe(Probe):
    """This is the probe for a user's script. An error in the probe is kept in `failure`, and never stops the script.

    Its handlers extend those of `Probe`, so "also" in a docstring means in addition to what the base class does.
    """

    def __init__(self) -> None:
        self.failure: Exception | None = None  # the first error in the probe's own code
        self._origins = ModuleOrigins()
        self._schedules = Schedules()
        self._loads = LoadTracker()
        self._audit = FigureAudit()
        self._runs_on_new_rows = False  # any model has, apart from training
        self._data_lines: dict[str, Line] = {}
        self._phases: list[Observed] = []  # that have ended
        self._trained_weights: set[int | None] = set()  # the fingerprints with which they ended
        super().__init__()

    def _start_recording(self) -> None:
        super()._start_recording()
        self._lines: dict[str, Line] = {}  # where each kind of call was first made
        self._observer = StepObserver(self._origins, self._trained_weights)
        # A model may hold parts that it does not train, such as a teacher or a moving average of itself.
        self._ran: set[nn.Module] = set()
        self._in_training: set[nn.Module] = set()
        self._layers.in_training = self._in_training
        self._batch_order = BatchOrder()
        self._held_out = HeldOutTracker()
        self._updates: dict[Optimizer, UpdateTracker] = {}
        self._call_site: CallSite | None = None  # of the latest pass, if that may be a validation
        self._first_held_out: list[HeldOut | None] = []  # as it was when a second optimizer took over
        self._earlier_rows: TrainingRows | None = None  # that the phase before trained the same weights on
        self._stepped: tuple[Tensor, Tensor] | None = None  # the last parameter, and its entries after the latest step
        self._forward_line: Line = ("", 0)  # of the latest pass with gradients
        self._trained_lines: set[Line] = set()
        self._trains_in_eval_mode = False
        self._trains_on_whole_batches = False
        self._nonfinite_batches = 0
        self._computes_in_float16 = False
        self._carries_state = False  # an RNN is given its hidden state from the previous batch
        # These two hold what has happened since the last backward pass, and begins a new phase if training goes on.
        self._join: dict[str, Line] = {}
        self._new_optimizers: list[Optimizer] = []

    def __enter__(self) -> Self:
        self._hooks.enter_context(reading_output(self._on_line))
        return super().__enter__()

    def _on_line(self, line: str) -> None:
        with self._catching_errors():
            self._audit.on_line(line, is_in_pass=self._latest_pass is not None)

    def close_last_pass(self) -> None:
        """Also inspect the last loss of a script that computed many, and differentiated none."""
        forward, use = self._training_pass, self._observer.usage.facts()
        is_idle = not self.has_trained and use is not None and use["made"] >= MIN_UNUSED_LOSSES and not use["used"]
        if is_idle and forward and forward.loss:
            with self._catching_errors():
                self.before_backward(forward.loss.value)
                self.after_backward()
        super().close_last_pass()

    def __exit__(self, *details: object) -> None:
        self._observer.trace.stop()
        super().__exit__(*details)

    @property
    def has_trained(self) -> bool:
        """Return whether any phase has made a backward pass."""
        return bool(self.backward_passes or self._phases)

    @property
    def _phase_steps(self) -> int:
        """Return the most steps that any one optimizer took, or the number of backward passes if none has stepped."""
        return max(self._loop.optimizer_steps.values(), default=self.backward_passes)

    @property
    def steps(self) -> int:
        """Return the steps of all phases."""
        return self._phase_steps + sum(phase["steps"] for phase in self._phases)

    def _note_join(self, kind: str) -> bool:
        """Note a call that may begin a new phase. Return False if this phase is too short, or there are too many."""
        may_end = self.backward_passes >= MIN_PHASE_PASSES and len(self._phases) + 1 < MAX_PHASES
        if may_end:
            self._join.setdefault(kind, calling_line())
            self.wants_every_module = True
        return may_end

    def _begin_phase(self, model: nn.Module) -> None:
        """Keep what was seen so far, and record the training of `model` that follows afresh."""
        self._close_pass()
        self._phases.append({**self.observed(), "loads": [], "misreports": []})
        self._trained_weights = self._observer.inventory.fingerprints()
        optimizers = self._new_optimizers or self._optimizers
        lines = {kind: line for kind, line in self._lines.items() if kind == "optimizer"} | self._join
        stepped, rows = self._stepped, self._training_rows
        self._start_recording()
        self._lines = lines
        if stepped and any(weight is stepped[0] for weight in model.parameters()):
            self._earlier_rows = rows if _first_entries(stepped[0]).equal(stepped[1].to(stepped[0])) else None
        for optimizer in optimizers:
            self.on_optimizer(optimizer)

    def on_error(self, error: Exception) -> None:
        """Keep the first error and let the script go on, since the fault is not the script's."""
        if self.failure is None:
            self.failure = error.with_traceback(None)  # the traceback's frames would keep a batch alive

    @contextmanager
    def _catching_errors(self) -> Iterator[None]:
        """Catch an error in the step observer, so that the step's curves and evidence are still recorded."""
        try:
            yield
        except Exception as error:
            self.on_error(error)

    def _note_line(self, kind: str) -> None:
        if kind not in self._lines:
            self._lines[kind] = calling_line()

    def on_new_module(self, module: nn.Module) -> None:
        """Record the line that constructs the module."""
        self._origins.record_construction(module)

    def on_outer_call(self, call: ModuleCall) -> None:
        """Pass the call to the step observer."""
        with self._catching_errors():
            self._observer.on_outer_call(call)

    def on_any_module(self, module: nn.Module, inputs: list[Tensor], is_outermost: bool) -> None:
        """Pass the call to the step observer. `Probe` needs these calls only before the first backward pass."""
        if self._join and is_outermost and module.training and torch.is_grad_enabled() and has_parameters(module):
            self._begin_phase(module)
        if not self._observer.is_inspecting:
            return
        if self.backward_passes == 0:
            super().on_any_module(module, inputs, is_outermost)
        self._ran.add(module)
        if torch.is_grad_enabled():
            self._in_training.add(module)
        if isinstance(module, nn.RNNBase) and self.backward_passes:
            self._carries_state |= len(inputs) > 1 and bool(inputs[-1].any())
        self._observer.on_any_module(module, inputs, is_outermost=is_outermost)

    def _on_new_pass(self, forward: ForwardPass) -> None:
        super()._on_new_pass(forward)
        self._observer.on_new_pass(forward)
        if forward.with_gradients:
            self._forward_line = calling_line()
            self._lines.setdefault("forward", self._forward_line)
        elif self.backward_passes:
            self._note_line("validation")
        self._call_site = None
        if self.backward_passes and (forward.may_validate or self._forward_line not in self._trained_lines):
            self._call_site = self._held_out.current_call_site()
        if self._call_site:
            norms = [part for part in forward.models[0].modules() if isinstance(part, BATCHNORMS)]
            # Any that is in eval mode may be the one that runs.
            is_training = all(norm.training for norm in norms) and any(norm.track_running_stats for norm in norms)
            self._call_site.in_training_mode = {"name": "batch norm", "line": None} if is_training else None

    def _on_scoring(self) -> None:
        """Take a pass that is scored where no training happens for a validation, whatever its mode."""
        if self._latest_pass and self._call_site and self._call_site.named_validation:
            self._latest_pass.may_validate = True

    def _close_pass(self) -> None:
        forward, site = self._latest_pass, self._call_site
        super()._close_pass()
        if forward and self.has_trained:
            self._runs_on_new_rows |= self._training_rows.overlap(forward.hashes) < 1
            call = self._audit.add(forward, site=site.number if site else -1, step=self.steps)
            if site and forward.may_validate:
                is_recorded = id(forward.models[0]) in self._trained_models or self._add_copy(forward, site)
                if is_recorded and call and not forward.loss:
                    site.add_scores(call, self.backward_passes)

    def _add_copy(self, forward: ForwardPass, site: CallSite) -> bool:
        """Record a pass as validation if the script calls it so, and runs a model like the trained one on new rows."""
        model = forward.models[0]
        if not site.named_validation or self._training_rows.overlap(forward.hashes):
            return False
        twin = next((other for other in self._trained_models.values() if _shapes(other) == _shapes(model)), None)
        if twin is not None:
            own, trained = (_first_entries(next(each.parameters())).float().cpu() for each in (model, twin))
            site.is_other_model = bool(torch.cosine_similarity(own, trained, dim=0) < UNRELATED)
            site.add(forward, self.backward_passes, self._training_rows, None)
        return twin is not None

    def _on_validation_pass(self, forward: ForwardPass) -> None:
        super()._on_validation_pass(forward)
        if self._call_site:
            self._call_site.add(forward, self.backward_passes, self._training_rows, self._earlier_rows)
        if forward.tokens and not forward.loss:
            self._observer.supervision.prompt_ends.update(map(int, forward.inputs[:, -1]))

    def _record_training_pass(self, forward: ForwardPass) -> None:
        """Also count a wrapped model as trained, since a script may validate it without its wrapper."""
        for wrapper in forward.models:
            if id(wrapper) not in self._trained_models:
                whole = WHOLE_MODEL * self._size_in_use(wrapper)
                parts = (part for part in wrapper.modules() if self._size_in_use(part) >= whole > 0)
                self._trained_models |= {id(part): part for part in parts}
        super()._record_training_pass(forward)
        self._audit.add(forward, site=0, step=0)
        self._trained_lines.add(self._forward_line)
        self._trains_in_eval_mode |= not forward.models[0].training and self._validation.round_count > 0
        labels = forward.labels()
        self._trains_on_whole_batches = labels is not None
        if labels is not None and self._loss_name not in REGRESSION:
            self._batch_order.add_classes(labels)

    def _size_in_use(self, module: nn.Module) -> int:
        layers = self._ran.intersection(module.modules())
        return sum(weight.numel() for layer in layers for weight in layer.parameters(False) if has_values(weight))

    def after_forward(self, module: nn.Module, output: object) -> None:
        """Also score a validation whose loss comes out of the model's fused head."""
        super().after_forward(module, output)
        forward = self._latest_pass
        if forward and not forward.with_gradients and not forward.loss:
            forward.loss = self._observer.main_loss.fused_validation(forward.output)

    def on_loss(self, call: LossCall) -> None:
        """Also note the line of the training loss, and look at its arguments."""
        call = self._observer.main_loss.with_prediction_first(call)
        self._on_scoring()
        forward, site = self._latest_pass, self._call_site
        is_metric = site is not None and (site.named_validation or not call.value.requires_grad)
        if is_metric and call.broadcasts() and call.prediction.numel() == call.target.numel():
            self._audit.note_broadcast(f"{call.name} is given {[*call.prediction.shape]} and {[*call.target.shape]}")
        if self._observer.losses.facts["squashed"]:
            call = replace(call, is_squashed=True)
        if call.value.requires_grad:
            super().on_loss(call)
            self._note_line("loss")
            if self._training_pass and self._training_pass.output is None:
                self._note_line("model_loss")
            self._observer.on_loss(call, is_training=not (self._training_pass and self._training_pass.may_validate))
            return
        if forward and forward.loss and call.name == self._loss_name != forward.loss.name:
            forward.loss = None  # the earlier call was a metric or an auxiliary loss
        super().on_loss(self._observer.main_loss.masked_like_training(call))

    def on_loss_error(self, prediction: Tensor) -> None:
        """Count a step as one with a non-finite loss if the loss raised on NaN, as `binary_cross_entropy` does."""
        if not prediction.isfinite().all():
            self.before_backward(prediction.sum())
            self.after_backward()

    def on_log_probabilities(self, loss_name: str, given: Tensor) -> None:
        """Check that the loss was given log-probabilities."""
        if self._observer.is_inspecting:
            self._observer.losses.read_log_probabilities(loss_name, given)

    def on_comparison(self, first: object, second: object) -> None:
        """Also score a classifier whose loss is hand-written, as if that were the cross-entropy."""
        self._on_scoring()
        super().on_comparison(first, second)
        forward = self._latest_pass
        if forward and isinstance(first, Tensor) and isinstance(second, Tensor):
            self._audit.on_comparison(forward, (first, second))
        if self._loss_name or not self._call_site or not forward or forward.output is None or not forward.may_validate:
            return
        call = loss_from_comparison("cross_entropy", forward.output, compared=(first, second))
        if call:
            self._observer.task_detector.computes_accuracy = True
            self._call_site.add_scores(call, self.backward_passes)

    def on_optimizer(self, optimizer: Optimizer) -> None:
        """Also note the line that makes the first optimizer. A later one may belong to the next phase."""
        if optimizer not in self._optimizers:
            if self._note_join("optimizer"):
                self._new_optimizers.append(optimizer)
                return
            if any(_share_weights(optimizer, other) for other in self._optimizers):
                self._note_line("repeated_optimizer")
        super().on_optimizer(optimizer)
        self._note_line("optimizer")
        self._observer.on_optimizer(optimizer)

    def before_step(self, optimizer: Optimizer) -> None:
        """Also read what the optimizer is given."""
        super().before_step(optimizer)
        if optimizer in self._updates:
            self._updates[optimizer].before_step()

    def on_event(self, kind: str, result: Any, args: Arguments, kwargs: Keywords) -> None:
        """Measure a load, count a scaler's step, note active dropout, or see a batch or where it is prepared."""
        owner, *given = *args, *kwargs.values()
        if kind == "state_taken" and "destination" not in kwargs:  # A submodule's call is given one.
            self._loads.on_state_taken(result, self.steps)
        elif kind == "load":
            is_trained = any(id(part) in self._layers.by_id for part in owner.modules())
            self._loads.on_load(owner, given[0], *result, trained_until=self.steps if is_trained else 0)
            if is_trained and not self._join.pop("load", None):  # A second load swaps the weights back.
                self._note_join("load")
        elif kind == "resume" and owner.state:
            self._note_join("resume")
        elif kind == "scaler_step" and given[0] in self._updates:
            self._updates[given[0]].after_scaler_step()
        elif kind == "batch":
            self._audit.on_batch(result)
        elif kind == "dropout" and self._call_site and self._latest_pass:
            settings = {"p": 0.5, "training": True} | dict(zip(("p", "training"), args[1:], strict=False)) | kwargs
            is_in_pass = self._latest_pass.output is None or not torch.is_grad_enabled()
            if settings["p"] and settings["training"] and is_in_pass:
                ignores_mode = not self._latest_pass.models[0].training
                self._call_site.in_training_mode = {"name": "dropout", "line": calling_line() if ignores_mode else None}
        elif kind == "data_loader":
            dataset = getattr(owner.dataset, "dataset", owner.dataset)  # as a Subset has
            functions = {"collator": owner.collate_fn, "dataset": getattr(type(dataset), "__getitem__", None)}
            found = {name: line for name, function in functions.items() if (line := definition_of(function))}
            self._data_lines = found | {"loader": calling_line()} | self._data_lines

    def on_pretrained(self, model: nn.Module, missing: list[str], unexpected: list[str]) -> None:
        """Measure a load that a library has made without `load_state_dict`."""
        with self._catching_errors():
            self._loads.on_load(model, {}, missing, unexpected, trained_until=0)

    def on_call(self, kind: str, owner: object) -> None:
        """Also note the call's line, unless it is the step that a scheduler takes as it is built."""
        super().on_call(kind, owner)
        for tracker in self._updates.values():
            tracker.on_call(kind)
        if isinstance(owner, LRScheduler):
            self._schedules.add(owner)
        if self.backward_passes or kind != "scheduler_step":
            self._note_line(kind)

    def before_backward(self, loss: Tensor) -> None:
        """Also note the line, check whether the batch has NaN or is a repeat, and inspect the step."""
        self._note_line("backward")
        for optimizer in self._new_optimizers:  # No module in training mode has run, so the phase goes on.
            super().on_optimizer(optimizer)
        self._join, self._new_optimizers = {}, []
        forward = self._training_pass
        inputs_are_finite = forward is None or bool(np.isfinite(forward.inputs).all())
        if not inputs_are_finite:
            self._nonfinite_batches += 1
        if forward and inputs_are_finite:  # Batches of NaN all look alike.
            self._batch_order.add(forward.hashes, forward.inputs, self.backward_passes)
        step = max(self._loop.optimizer_steps.values(), default=0) + 1
        with self._catching_errors():
            self._observer.before_backward(loss, forward, step=step, inputs_are_finite=inputs_are_finite)
        super().before_backward(loss)
        self._follow_updates(forward)

    def _follow_updates(self, forward: ForwardPass | None) -> None:
        for optimizer in self._optimizers[:MAX_FOLLOWED_OPTIMIZERS]:
            if optimizer not in self._updates:
                self._updates[optimizer] = UpdateTracker(optimizer)
        batch = None
        if forward and any(tracker.is_following for tracker in self._updates.values()):
            labels = forward.labels()
            batch = hash((forward.inputs if labels is None else labels).tobytes())
            self._computes_in_float16 = forward.output is not None and forward.output.dtype == torch.float16
        for tracker in self._updates.values():
            tracker.before_backward(batch)

    def after_backward(self) -> None:
        """Also let the step observer read the gradients and run its dependence tests."""
        super().after_backward()
        for tracker in self._updates.values():
            if tracker.is_following:
                tracker.after_backward(self._loss_scale())
        self.wants_every_module = self._observer.is_inspecting
        self._observer.after_backward(is_sampled=self._is_sampled_step)

    def after_step(self, optimizer: Optimizer) -> None:
        """Also note the line. A later optimizer may train on what an earlier one held out, as in cross-validation."""
        is_second = len(self._loop.optimizer_steps) == 1 and optimizer not in self._loop.optimizer_steps
        if is_second and not self._observer.is_inspecting:
            self._first_held_out.append(self._held_out_facts())
        self._note_line("step")
        super().after_step(optimizer)
        self._observer.after_step(optimizer)
        last = next((weight for weight in [*parameters_of(optimizer)][::-1] if weight.grad is not None), None)
        self._stepped = None if last is None else (last, _first_entries(last))
        for tracker in self._updates.values():
            tracker.after_step(optimizer)

    def _held_out_facts(self) -> HeldOut | None:
        if self._first_held_out:
            return self._first_held_out[0]
        # A script may also run its model on all rows and mask its loss, or tell its rows apart by a second input.
        has_whole_rows = self._trains_on_whole_batches and not self._observer.has_several_inputs
        is_all_there_is = self._audit.prints_validation and has_whole_rows and not self._runs_on_new_rows
        common_class = self._observer.classes.commonest_label()
        has_validated = any(phase["held_out"] and phase["held_out"]["overlap"] < CLEAN for phase in self._phases)
        return self._held_out.facts(
            self._training_rows, common_class, is_all_there_is=is_all_there_is, has_validated=has_validated
        )

    def _row_mixing(self) -> Dependence | None:
        """Return the result of the row mixing test, unless the "rows" may be the positions of one unbatched sample."""
        dependence = self._observer.dependence
        mixing = dependence.row_mixing
        if mixing and mixing["found"] and dependence.may_be_one_sequence and not self._batch_order.rows_are_samples():
            return None
        return mixing

    def _corrected_evidence(self, held_out: HeldOut | None) -> Evidence:
        """Return the evidence, adjusted so that valid but unusual training code does not look faulty."""
        evidence = self.evidence()
        curves = evidence["curves"]
        if self._loss_name or self._observer.trains_on_one_mean:  # A model without inputs has no recorded pass.
            curves["constant_loss"] = self._observer.baseline.loss() or curves["constant_loss"]
        if 2 * self._validation.latest_step < self.backward_passes:  # It says nothing of how the run ends.
            curves["val_loss"] = []
        validated = self._validation.sample.labelled()
        if validated and curves["constant_loss"] and self._loss_name and self._loss_name in REGRESSION:
            # A script may train on standardised targets, and validate in their own units.
            guess = best_constant_prediction(self._loss_name, validated.labels)
            if guess and (ratio := guess.loss / curves["constant_loss"]) > OTHER_UNITS:
                curves["val_loss"] = [loss / ratio for loss in curves["val_loss"]]

        weights_moved = any(layer["travel"] for layer in evidence["weights"]["layers"])
        if weights_moved and not self._loop.optimizer_steps:
            # The script updates its weights by hand, and needs no optimizer.
            code = evidence["code"]
            code["counts"]["step"] = self.backward_passes
            code["unoptimized"] = []
            code["discarded_share"] = 0

        if any(isinstance(optimizer, LBFGS) for optimizer in self._optimizers):
            evidence["code"]["discarded_share"] = 0  # each of its steps makes many backward passes, and uses them all

        data = evidence["data"]
        if data and self._observer.main_loss.is_hand_written and self._loss_name == "mse_loss":
            data["label_conflicts"] = None  # recovered targets are not exact to the last bit
        if data and data["overlap"] and held_out is None:  # the script only evaluated on its training set
            data["val_signal"] = None
            curves["val_loss"] = []
            curves["val_error"] = []
        if data:
            data["overlap"] = held_out["overlap"] if held_out else None
        return evidence

    def observed(self) -> Observed:
        """Return all that was seen. If the probe failed before it had recorded any loss, raise that error."""
        if self._phases and not self.backward_passes:
            return {**self._phases[-1], "loads": self._loads.facts()}
        if self.failure and not self._losses.values():
            raise self.failure
        with threadpool_limits(1, "blas"):  # The matrices are small, and on a busy machine threads wait for each other.
            return self._observed_phase()

    def _observed_phase(self) -> Observed:
        observer = self._observer
        stepped = list(self._loop.optimizer_steps)
        held_out = self._held_out_facts()
        never_shuffled = self._batch_order.is_never_shuffled(self.backward_passes)
        return {
            "earlier": self._phases[-1] if self._phases else None,
            "evidence": self._corrected_evidence(held_out),
            "task": observer.task(),
            "steps": self._phase_steps,
            "lines": self._data_lines | self._lines,
            "nonfinite_batches": self._nonfinite_batches,
            "never_shuffled": never_shuffled and not self._carries_state,
            "one_class_batches": self._batch_order.one_class_batches(),
            "trains_in_eval_mode": self._trains_in_eval_mode,
            "loss_use": observer.usage.facts(),
            "optimizers": len(stepped),
            "takes_turns": observer.task_detector.takes_turns,
            "distinctive_rows": self._batch_order.rows_are_distinctive,
            "layers": observer.inventory.facts(list(self._optimizers), stepped),
            "first_layer_input": observer.inventory.first_layer_input,
            "loss": observer.losses.facts.copy(),
            "nonfinite": observer.nonfinite.facts(self._phase_steps, list(observer.inventory.weights())),
            "sequences": observer.sequences(),
            "row_mixing": self._row_mixing(),
            "classes": observer.classes.scores(observer.classes.commonest_label()),
            "held_out": held_out,
            "schedule": self._schedules.facts(self._optimizers[-1]) if self._optimizers else None,
            "updates": [tracker.facts() for tracker in list(self._updates.values())],
            "computes_in_float16": self._computes_in_float16,
            "has_several_inputs": observer.has_several_inputs,
            "leak": observer.dependence.leaks.leak,
            "loads": self._loads.facts(),
            "prints_nan": self._audit.prints_nan,
            "misreports": self._audit.facts(self._training_rows.distinct),
        }


def _first_entries(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:256].clone()


def _shapes(module: nn.Module) -> list[torch.Size]:
    return [weight.shape for weight in module.parameters() if has_values(weight)]


def _share_weights(first: Optimizer, second: Optimizer) -> bool:
    return not set(map(id, parameters_of(first))).isdisjoint(map(id, parameters_of(second)))
