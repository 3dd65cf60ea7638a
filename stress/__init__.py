"""Hostile conditions, on loopback and bounded in time. `make stress` runs them all."""
