"""How often the 95% intervals of `evaluate` cover the true mean of a simulated series of scores."""

import numpy as np
import scipy.signal

from benchmarks.tables import print_table
from stages.evaluate.bootstrap import Bootstrap, Confidence, Floats, longest_memory

SERIES = 3000
CASES = [(0.0, 20), (0.5, 50), (0.5, 200), (0.8, 571), (0.9, 400), (0.95, 400)]
"""The correlation of neighbouring scores, and the length of a series."""
_SETTLING_STEPS = 100


def coverage(correlation: float, length: int, series: int = SERIES) -> float:
    """Each series is an autoregression whose true mean is 0."""
    shocks = np.random.default_rng(1).normal(size=(series, _SETTLING_STEPS + length))
    counts: dict[int, Floats] = {}  # They depend only on the length of a block, and drawing them is slow.
    covered = 0
    for scores in scipy.signal.lfilter([1], [1, -correlation], shocks)[:, _SETTLING_STEPS:]:
        bootstrap = Bootstrap(length, Confidence(), longest_memory([scores]))
        if bootstrap.block not in counts:
            counts[bootstrap.block] = bootstrap.counts
        low, high = bootstrap.interval(scores.mean(), counts[bootstrap.block] @ scores / length)
        covered += low < 0 < high
    return covered / series


def main() -> None:
    heads = ["Correlation of neighbours", *(f"{correlation:g}" for correlation, _ in CASES)]
    lengths = ["Initial times", *(str(length) for _, length in CASES)]
    print_table(heads, [lengths, ["Coverage", *(f"{coverage(*case):.1%}" for case in CASES)]])


if __name__ == "__main__":
    main()
