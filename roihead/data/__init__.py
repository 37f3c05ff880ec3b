"""Label files, images and scoring. No torch, and nothing of the model."""
