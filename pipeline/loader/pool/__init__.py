"""The samples' bytes: threads decode blocks into a pool of bounded size, and gather batches from it."""
