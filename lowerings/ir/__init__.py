"""Traces a function into a `Program`, and cuts that into stages."""
