"""Record and size in, lines of Rich text out. The screen and line mode share it."""
