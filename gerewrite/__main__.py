"""`python -m gerewrite`."""

import sys

from gerewrite.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
