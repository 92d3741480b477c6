"""Where models are kept, so that an old one can be had again."""
