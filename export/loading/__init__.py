"""From a name, a config or a checkpoint to a model."""
