"""The parts of a repository for Triton Inference Server, and the code that serves encoded images in it."""
