"""Attention's maths: `softmax.py` has the formula, and `floats.py` and `shorts.py` its two products."""
