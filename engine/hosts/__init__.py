"""The adapters, which alone import a host."""
