"""A converted NNX class as the Linen module that it used to be."""
