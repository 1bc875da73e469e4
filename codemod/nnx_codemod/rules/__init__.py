"""Facts about Flax layers and array operations."""
