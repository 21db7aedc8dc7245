"""What a trace has read, and the full and quick checks that all of it is unchanged."""
