"""Runs a user's training under the probe, consults an agent, and explains the result. It needs no Ray."""
