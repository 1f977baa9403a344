"""Compiles optimizer configs and holds them to eager's results and to a table of launch counts."""
