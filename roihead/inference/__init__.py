"""Runs an exported model: `Predictor`, its runners, tiling and batch jobs. No torch."""
