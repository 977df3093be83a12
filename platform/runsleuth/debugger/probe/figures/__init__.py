"""Compares the losses and accuracies that a script prints with those of its forward passes."""
