"""Convolution: the problem, its kernel families and their descriptions."""
