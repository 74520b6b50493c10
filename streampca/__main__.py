"""Run the command line as `python -m streampca`."""

import sys

from streampca._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
