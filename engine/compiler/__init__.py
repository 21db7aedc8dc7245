"""Turns programs into machine code, in a worker process."""
