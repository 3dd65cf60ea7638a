"""Helpers for what users write in the fields of a stage: numbers, names of variables and expressions."""
