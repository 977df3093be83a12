"""Behaviour cloning: a policy that imitates logged actions."""
