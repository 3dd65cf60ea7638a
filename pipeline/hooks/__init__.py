"""The evaluator, by which a tool such as a pruner drives training that it did not write."""
