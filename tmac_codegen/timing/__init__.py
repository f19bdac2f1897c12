"""Timing as a model would see it: weights from memory, and rivals in turn. The tuner and the benchmark share it."""
