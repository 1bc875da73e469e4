"""Rewrites the code that uses converted models, from `init`, `apply` and `TrainState` to plain NNX."""
