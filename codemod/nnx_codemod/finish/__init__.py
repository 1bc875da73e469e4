"""Removes the traces of the migration that nothing needs any longer."""
