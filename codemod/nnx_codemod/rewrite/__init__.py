"""Applies `Edits` to a file's concrete syntax tree, with LibCST. It decides nothing about the model."""
