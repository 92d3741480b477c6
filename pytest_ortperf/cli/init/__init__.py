"""`ortperf init`"""

from pytest_ortperf.cli.init.command import define

__all__ = ["define"]
