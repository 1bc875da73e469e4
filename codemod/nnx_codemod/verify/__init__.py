"""Evidence that converted classes compute what their Linen originals did.

`record/` runs inside the user's program and `worker/` in a subprocess. Only they import jax.
"""
