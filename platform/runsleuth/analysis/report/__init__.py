"""Writes one HTML file about some runs, which works offline and runs no script."""
