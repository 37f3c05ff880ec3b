"""`roihead verify`: runs a model and its export on the same images, and reports how they differ."""
