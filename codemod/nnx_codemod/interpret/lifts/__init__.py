"""Linen's lifted transforms."""
