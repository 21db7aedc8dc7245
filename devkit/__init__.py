"""What the demo, the tests and the benchmarks share: real ComfyUI hosts and seeded models. Not part of the wheel."""
