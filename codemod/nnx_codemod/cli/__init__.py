"""The command line. Importing it costs little more than importing click: commands load their work when run."""

from nnx_codemod.cli.convert import command as main

__all__ = ["main"]
