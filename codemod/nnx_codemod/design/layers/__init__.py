"""The decision on each layer, parameter and variable, and the code that builds it."""
