"""How long the tests search. `make fuzz` sets GEREWRITE_FUZZ, and gets the long form of each search.

As a pytest plugin, this shortens the `check_pass` of a test that gives no number, such as one from the docs.
"""

import os
from pathlib import Path

from gerewrite import testing

IS_LONG = float(os.environ.get("GEREWRITE_FUZZ") or 1) > 1
SHORT_FIRINGS = 20


def effort(usual, *, long):
    return long if IS_LONG else usual


def shorten_default_searches(monkeypatch):
    """In this process, and in any pytest that it starts."""
    if IS_LONG:
        return
    monkeypatch.setitem(testing.check_pass.__kwdefaults__, "firings", SHORT_FIRINGS)
    monkeypatch.setenv("PYTEST_PLUGINS", __name__)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)


def pytest_collection_finish():
    """No earlier, since a test module may declare an operator, and that must come before the kit is imported."""
    testing.check_pass.__kwdefaults__["firings"] = SHORT_FIRINGS
