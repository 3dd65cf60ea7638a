"""Helpers that arrange data for a network, and the networks that no single field owns."""
