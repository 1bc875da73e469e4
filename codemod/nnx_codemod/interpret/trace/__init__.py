"""What the interpreter records, and what a parent knows of a child."""
