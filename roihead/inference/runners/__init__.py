"""One runner for each runtime."""
