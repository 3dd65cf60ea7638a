"""`pipeline report`: one self-contained HTML page of what a cache holds for a catalog."""
