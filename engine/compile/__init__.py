"""Decides which graphs to build, and builds them in worker processes."""
