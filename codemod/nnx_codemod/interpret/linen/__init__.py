"""Layers, variables and the rest of Linen's module API."""
