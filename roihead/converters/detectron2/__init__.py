"""From detectron2. In a config, an absent key has detectron2's default."""
