"""Scoring a model in physical units, beside baselines."""
