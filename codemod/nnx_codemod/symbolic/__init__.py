"""Sizes and values as symbolic expressions, and the program that computes them."""
