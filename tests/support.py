import os

import pytest


def require(condition, reason):
    """Skip when something outside the project is missing, but never in CI."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
