"""Speed and memory, as ratios to peers within one run. `make bench` runs them all."""
