"""A distributed experiment platform on Ray RLlib, whose agents debug PyTorch training runs."""

__version__ = "0.1.0"
