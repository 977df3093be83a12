"""Applies fixes to a running script through hooks, without a change to its file.

Each fix is a context manager, and holds for the length of its block. Fixes are entered after the probe, so the probe
sees what they pass on. A fix leaves alone any form of its fault that it cannot mend, and the probe then sees that too.

Only `descriptions` can be imported without torch.
"""
