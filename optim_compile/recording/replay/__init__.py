"""Traces a step's Python once for each kind of parameter, and replays that trace for all of them."""
