"""Immutable stores, their partitions and their manifests."""
