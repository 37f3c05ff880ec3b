"""Reads images, video and labels, and writes results. No torch."""
