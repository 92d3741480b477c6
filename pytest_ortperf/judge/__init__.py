"""From a plan and its evidence to a verdict, and from a verdict to what the run does. No I/O."""
