"""The harness, `explain`, `bench` and the command line."""
