"""`roihead.save`, and the form in which it stores a model's modules."""
