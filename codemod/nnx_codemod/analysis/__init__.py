"""Works out how each Linen class splits into a constructor and methods."""
