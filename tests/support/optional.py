"""Marks for tests that need a library which some Pythons lack."""

from importlib.util import find_spec

import pytest

NO_TENSEAL = "vertical studies need TenSEAL, which has no build for Python 3.15"
needs_tenseal = pytest.mark.skipif(not find_spec("tenseal"), reason=NO_TENSEAL)
