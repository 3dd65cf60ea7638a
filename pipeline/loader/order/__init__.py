"""Which samples a batch holds. Every order is a pure function of the seed and the epoch."""
