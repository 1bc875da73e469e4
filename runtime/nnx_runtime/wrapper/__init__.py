"""A Linen module inside an NNX model."""
