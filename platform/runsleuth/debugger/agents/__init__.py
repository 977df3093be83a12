"""The debugger env's baselines."""
