"""A model as a program that needs only torch."""
