"""Pruning the model of any field."""
