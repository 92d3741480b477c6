"""Finding why a test's code got slower."""
