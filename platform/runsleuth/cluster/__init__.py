"""Starts or joins Ray, and finds a user's files on its nodes."""
