"""Scores and times a model. No torch."""
