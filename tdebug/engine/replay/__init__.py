"""Work that the run itself never did, done without leaving a mark on it."""
