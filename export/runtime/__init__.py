"""Predictor, its runners and its masks. No torch."""
