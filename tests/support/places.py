"""Where the checkout and the files of released versions are."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored" / "version-1"
