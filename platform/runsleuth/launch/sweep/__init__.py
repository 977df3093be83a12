"""Runs many settings and seeds on Ray Tune, and ranks them."""
