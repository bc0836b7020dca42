"""ROLLICK_THOROUGH=1 adds the slow variants of tests, and more cases to those that search."""

import os

import pytest

THOROUGH = os.environ.get("ROLLICK_THOROUGH") == "1"


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)
