"""What became of each class, and the ways to show it."""
