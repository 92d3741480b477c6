"""The steps of a case: plan, gather, explain and record. Also bisecting, and a baseline's history."""
