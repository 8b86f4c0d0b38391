"""The vocabulary that the front end and the program share, and its framing."""
