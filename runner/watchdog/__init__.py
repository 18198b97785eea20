"""Noticing that a worker hangs, from a small process beside it that needs nothing of the worker."""
