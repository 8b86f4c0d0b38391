"""The life of the process. Nothing here imports torch."""
