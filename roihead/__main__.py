"""`python -m roihead`, which is also how `torchrun -m roihead` starts it."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
