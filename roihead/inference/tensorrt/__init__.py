"""Loads TensorRT and registers the plugins."""
