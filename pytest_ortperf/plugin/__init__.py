"""Options, markers, fixtures and collection: the only code that imports pytest."""
