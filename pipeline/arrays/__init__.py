"""Labelled arrays, wherever they are stored: their schema, their timeline, and the samples that are cut from them."""
