"""Starts the program, keeps its output, reports how it ended, and knows which programs are alive."""
