"""The connection to a program, and the command language."""
