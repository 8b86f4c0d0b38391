"""One file for each pane. `base.py` says what a pane is, and `ui/workspace.py` lists them."""
