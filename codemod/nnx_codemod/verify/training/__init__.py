"""Runs a training command on two versions of a project, and compares them step by step."""
