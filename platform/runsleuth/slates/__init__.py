"""Learns to order candidates from logs. It holds the logs, the model and estimates of its value, and needs no Ray."""
