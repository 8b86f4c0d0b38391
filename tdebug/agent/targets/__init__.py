"""The things that can be debugged. Each one starts a session and runs the code."""
