"""Runs a user's training under the probe, consults an agent, and explains. Needs no Ray."""
