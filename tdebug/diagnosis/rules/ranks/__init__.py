"""Rules about a job of several ranks. `training.ranks` gathers their evidence."""
