"""The search for a model's fastest configuration."""
