"""Decides what becomes of a class. The results are a `ClassPlan`, and for a whole family the `Edits`."""
