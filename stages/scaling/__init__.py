"""The parts of `normalize`: its formulas, the figures that it is given, and those that it finds."""
