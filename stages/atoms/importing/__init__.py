"""`pipeline import deepmd`."""
