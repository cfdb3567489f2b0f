"""Sweeping, training, predicting and evaluating, from files."""
