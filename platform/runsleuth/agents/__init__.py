"""Trained policies, baselines, and playing any agent on any env."""
