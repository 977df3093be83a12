"""The adjoint clip's default limit is here alone, so that an experiment file can be read without Ray or torch."""

DEFAULT_ADJOINT_CLIP = 3.0
