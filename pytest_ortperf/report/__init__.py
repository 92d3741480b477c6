"""Renderers of the JSON report. They format, and decide nothing."""
