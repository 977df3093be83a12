"""Trains, resumes and evaluates a run."""
