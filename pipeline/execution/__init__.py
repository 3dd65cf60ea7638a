"""Planning a graph against a cache, and running the plan on Dask."""
