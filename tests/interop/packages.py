"""Other systems' packages, which the Makefile installs for the tests."""

import os
from importlib.util import find_spec

import pytest


def require(name):
    """Skip where a package is not installed, except in CI."""
    if not (find_spec(name.partition(".")[0]) and find_spec(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}")
