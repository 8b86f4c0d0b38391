"""The command line: arguments, and the front end that has no screen."""
