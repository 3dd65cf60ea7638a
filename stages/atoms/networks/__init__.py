"""The torch modules that the recipes in `models.py` and `descriptors.py` build."""
