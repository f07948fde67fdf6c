"""`python -m pallas_te`, which is `pallas-te` without installing it."""

import sys

from pallas_te.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
