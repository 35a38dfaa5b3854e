"""What the scripts share, one job a file. A script imports this before torch."""

from common import source  # noqa: F401  (it reads the code, so it must come before anything slow)
