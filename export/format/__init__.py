"""What a stored file says about itself. No torch."""
