"""Traceable forms of the ops whose scalar argument must stay a run-time value."""
