"""`python -m gerewrite`."""

import sys

from gerewrite.cli.main import run

if __name__ == "__main__":
    sys.exit(run())
