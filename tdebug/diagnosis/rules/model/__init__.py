"""Rules about one call of a model: one file for each kind of finding, named for it."""
