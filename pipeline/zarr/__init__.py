"""Reading and writing zarr: any group through zarr-python, and our own shards directly."""
