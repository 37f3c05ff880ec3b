"""From a model to an ONNX graph: its options, its precision and its fallback bodies."""
