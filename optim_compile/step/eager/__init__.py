"""Runs a rule with ordinary torch ops: a parameter at a time, or over lists."""
