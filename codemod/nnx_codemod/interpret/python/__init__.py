"""Python's own constructs."""
