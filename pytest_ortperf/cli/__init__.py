"""The ortperf command: whatever is not a test run."""
