"""Which classes `--only` and `--next` stand for."""
