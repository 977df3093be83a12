"""This package holds what is known of a training run, and turns it into features and into words."""
