"""Fills a recording from a running program, stops the program, and calls its model again."""
