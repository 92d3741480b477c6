"""Plain data that every layer shares: checks, evidence, verdicts, records, units and errors."""
