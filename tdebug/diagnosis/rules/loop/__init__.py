"""Rules about the training loop. `tdebug.training` gathers their evidence while the script runs."""
