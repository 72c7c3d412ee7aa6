"""Each format describes its files as a `Matrix`, from which sources are opened."""
