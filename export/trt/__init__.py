"""Building TensorRT engines, and the Python plugins. No torch."""
