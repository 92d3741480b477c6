import sys

from pytest_ortperf.cli.main import main

sys.exit(main())
