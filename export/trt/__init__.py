"""Builds TensorRT engines from exported ONNX files. It needs no torch."""
