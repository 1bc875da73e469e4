"""Layers that compute exactly as Linen's do, where NNX's own differ."""
