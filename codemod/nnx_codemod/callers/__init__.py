"""Rewrites training code as plain NNX. `rewrite.py` is the entry point."""
