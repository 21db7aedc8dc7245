"""Signed graphs on disk: the automatic cache and saved graph files."""
