"""Runs one class on symbolic values. The result is a `ClassTrace`.

It follows sizes through the code, notes where layers are made and called, and writes every build-time statement into
a program from which `__init__` is later sliced.
"""
