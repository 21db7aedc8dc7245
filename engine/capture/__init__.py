"""Turns one block call into a program, and a guard that says when that program still applies."""
