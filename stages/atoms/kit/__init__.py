"""`model.dp`, the file in which deepmd-kit keeps a model for all its backends."""
