"""The `exception` rule, with one file for each family of errors that it explains."""
