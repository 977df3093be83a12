"""Objectives, distributions and layers, in plain torch."""
