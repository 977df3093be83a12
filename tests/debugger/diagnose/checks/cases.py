"""Turns a function that trains something into a test of the diagnosis that it gets."""

import functools
import json
import re

import pytest
import torch

import runsleuth
from runsleuth.debugger.diagnose.consultation import consult
from runsleuth.debugger.diagnose.diagnosis import conclude, default_agent

SEED = 0
NUMBER = r"(-?\d+(?:\.\d+)?(?:e[+-]\d+)?)"
SAMPLING_ERROR = 0.1  # relative, of a number that is written as ~80
_COVERED = set()

# These are the contract's names. They are written out, so that a check which changes its own is caught.
CODE_BUGS = {
    "constant_inputs",
    "detached_graph",
    "frozen_parameters",
    "loss_broadcasting",
    "missing_activation",
    "missing_causal_mask",
    "missing_step",
    "missing_zero_grad",
    "nonfinite_data",
    "padding_in_loss",
    "rows_mixed",
    "softmax_before_cross_entropy",
    "sorted_batches",
    "target_in_inputs",
    "unreachable_targets",
    "unstable_operation",
    "untrained_targets",
    "update_lost",
    "weights_not_loaded",
    "wrong_label_shift",
    "wrong_loss_input",
    "wrong_metric",
    "wrong_mode",
    "wrong_optimizer_params",
}
INFERRED_CAUSES = {
    "label_mismatch",
    "lr_too_high",
    "lr_too_low",
    "overfitting",
    "unnormalized_inputs",
    "vanishing_gradients",
}


def diagnosis_of(watch):
    """Return a watch's diagnosis. A failure of the probe is an error here."""
    assert watch._probe.failure is None
    diagnosis = watch.diagnose()
    # The command gets the same report as JSON, in which each tuple has become a list.
    observed = json.loads(json.dumps(watch._probe.observed()))
    from_json = conclude(observed, consult(default_agent(), observed["evidence"]), finished=watch.finished)
    assert str(from_json) == str(diagnosis)
    return diagnosis


def diagnose(train, /, *args, **kwargs):
    """Call a function that trains, seeded and under the probe, and return the diagnosis."""
    torch.manual_seed(SEED)
    with runsleuth.watch() as watch:
        train(*args, **kwargs)
    return diagnosis_of(watch)


def faults_in(diagnosis):
    """Return the names of the faults that a diagnosis reports, with the leading one first."""
    pairs = [{"cause": diagnosis.cause, "detail": diagnosis.detail}, *diagnosis.also]
    return [pair["detail"] or pair["cause"] for pair in pairs if pair["cause"] not in ("healthy", None)]


def _slow_but_the_first(check, relation, fault):
    """The quick suite has one broken case and one look-alike for each fault."""
    setattr(check, relation, fault)
    is_first = (relation, fault) not in _COVERED
    _COVERED.add((relation, fault))
    return check if is_first else pytest.mark.slow(check)


def contains(message, phrase):
    """Return whether a message has a phrase, in which ~80 stands for any number within sampling error of 80."""
    pieces = re.split(f"~{NUMBER}", phrase)
    matches = re.finditer(NUMBER.join(map(re.escape, pieces[::2])), message)
    expected = pytest.approx([float(number) for number in pieces[1::2]], rel=SAMPLING_ERROR)
    return any([float(number) for number in match.groups()] == expected for match in matches)


def broken(fault, *, blames, says):
    """Make a test of a run that has this fault and no other.

    `blames` is how the line that must change begins. `says` is a phrase that the message must contain, or a tuple of
    them. In a phrase, {name} is a parameter of the test, and ~80 is a number that depends on the random sample.
    """
    phrases = [says] if isinstance(says, str) else says
    assert phrases, "a broken case must say what its message holds"
    assert all(phrases), "every message holds the empty phrase"
    cause, detail = ("code_bug", fault) if fault in CODE_BUGS else (fault, None)
    basis = "inferred" if fault in INFERRED_CAUSES else "observed"

    def decorate(train):
        @functools.wraps(train)
        def check(**arguments):
            diagnosis = diagnose(train, **arguments)
            assert (diagnosis.cause, diagnosis.detail, diagnosis.basis) == (cause, detail, basis), str(diagnosis)
            assert diagnosis.also == [], str(diagnosis)
            assert diagnosis.findings[0].source().startswith(blames), str(diagnosis)
            for phrase in phrases:
                assert contains(diagnosis.findings[0].message, phrase.format(**arguments)), str(diagnosis)
            assert diagnosis.runner_up is None or diagnosis.runner_up[1] < diagnosis.confidence

        return _slow_but_the_first(check, "shows", fault)

    return decorate


def look_alike(fault, *, may_abstain=False):
    """Make a test of a run that resembles this fault, and has none.

    It must be called healthy, unless `may_abstain` says that its loss is no proof of health.
    """
    allowed = ("healthy", None) if may_abstain else ("healthy",)

    def decorate(train):
        @functools.wraps(train)
        def check(**arguments):
            diagnosis = diagnose(train, **arguments)
            assert diagnosis.cause in allowed, str(diagnosis)
            assert diagnosis.also == [], str(diagnosis)

        return _slow_but_the_first(check, "resembles", fault)

    return decorate
