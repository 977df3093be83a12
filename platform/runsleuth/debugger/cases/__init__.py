"""This package makes a bank's cases: it draws workloads, injects faults, and measures every fix by training again."""
