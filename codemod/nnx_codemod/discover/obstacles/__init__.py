"""What keeps a class in Linen, as far as syntax shows."""
