"""Builds a detector from a name, a config, a factory or a checkpoint, and adapts one to a data set."""
