"""Predictions as zarr."""
