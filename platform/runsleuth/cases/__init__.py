"""Workloads, faults and fixes, and the builder that measures them into a bank."""
