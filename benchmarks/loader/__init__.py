"""`ShardedDataset` against other loaders."""
