"""What the panes show, worked out from a run."""
