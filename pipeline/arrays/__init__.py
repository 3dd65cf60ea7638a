"""Labelled arrays: their axes, times, packing, schemas and zarr encoding."""
