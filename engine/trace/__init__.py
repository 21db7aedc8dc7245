"""Turns one block call into a program, and notes what the call read."""
