"""Runs the phases over a project, children first. The result is a `Conversion`."""
