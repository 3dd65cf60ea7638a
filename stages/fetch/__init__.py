"""Reading sources: one reader a file format, and the join of many files into one dataset."""
