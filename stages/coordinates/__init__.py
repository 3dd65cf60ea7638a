"""Helpers that read, compare and pick by coordinates: times, places and their units."""
