"""Records, units and errors that every layer shares."""
