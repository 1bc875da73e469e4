"""Turns the results of the analysis into source text."""
