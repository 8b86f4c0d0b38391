"""The screen. Keys change state on the event loop; one thread asks the program and draws."""
