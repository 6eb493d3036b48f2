"""`python -m univfast`."""

import sys

from univfast.cli import main

if __name__ == "__main__":
    sys.exit(main())
