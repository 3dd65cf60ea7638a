"""A model, whether it is about to be trained or has been: its task, its parts, and the folder that holds it."""
