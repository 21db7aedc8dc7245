"""Builds each of the host's diffusion models and VAEs, small and seeded, and measures what Kiln makes of it."""
