"""The subprocess that imports both versions of the user's code and compares them."""
