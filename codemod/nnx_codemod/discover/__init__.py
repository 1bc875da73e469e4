"""Finds the module classes and their uses, by syntax alone. The result is a `Catalog`."""
