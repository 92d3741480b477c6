"""What a model is fed: generated values, or the user's own."""
