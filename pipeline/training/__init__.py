"""Tasks, the training loop and its checkpoints."""
