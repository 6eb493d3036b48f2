"""Notes and errors: one line each, on standard error."""

import sys


def tell(kind: str, message: object) -> None:
    print(f"univfast: {kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)
