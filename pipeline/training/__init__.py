"""Tasks, the training loop and the ranks that run it."""
