"""From zarr to shuffled torch batches, in bounded memory."""
