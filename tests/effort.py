"""How long the tests search. `make fuzz` sets GEREWRITE_FUZZ, and gets the long form of each search.

As a pytest plugin, this shortens the `check_pass` of a test that gives no number, such as one from the docs.
"""

import os
from pathlib import Path

from gerewrite.testing import check_pass

IS_LONG = float(os.environ.get("GEREWRITE_FUZZ") or 1) > 1
DEFAULT_FIRINGS = check_pass.__kwdefaults__["firings"] if IS_LONG else 20


def effort(usual, *, long):
    return long if IS_LONG else usual


def shorten_default_searches(monkeypatch):
    """In this process, and in any pytest that it starts."""
    monkeypatch.setitem(check_pass.__kwdefaults__, "firings", DEFAULT_FIRINGS)
    monkeypatch.setenv("PYTEST_PLUGINS", __name__)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)


def pytest_configure():
    check_pass.__kwdefaults__["firings"] = DEFAULT_FIRINGS
