"""Timings and memory measurements. See docs/internals/benchmarks.md."""
