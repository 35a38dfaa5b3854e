"""What the scripts share, one job a file. A script imports this before torch."""

import os

from common import source  # noqa: F401  (it reads the code, so it must come before anything slow)

# Importing torch reads this once. By default its threads spin for so long while they wait for each other,
# that a run crawls as soon as another program holds one core.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
