"""Rewrite Flax Linen modules as NNX modules. The command line is the public interface."""
