"""The stored cases that the env plays."""
