"""Serves block calls from graphs while a model runs."""
