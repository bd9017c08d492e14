"""The pytest plugin. It imports the rest of the kit only when a test asks for a fixture."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from gerewrite.testing.fixtures import Kit


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gerewrite").addoption(
        "--update-graphs", action="store_true", help="write the snapshot files of rewrites(snapshot=...)"
    )


def pytest_load_initial_conftests() -> None:
    """Let tests import `ge`, where no real one is installed."""
    from gerewrite.compat.importing import Fallback

    if not any(isinstance(finder, Fallback) for finder in sys.meta_path):
        sys.meta_path.append(Fallback())


@pytest.fixture(params=["onnx", "ge"])
def gerewrite_kit(request: pytest.FixtureRequest) -> Kit:
    """What `rewrites` and `declines` share, so that a test with both still runs once per dialect."""
    from gerewrite.testing.fixtures import Kit

    return Kit(request)


@pytest.fixture
def rewrites(gerewrite_kit: Kit) -> Any:
    """`rewrites(a_pass, before, after)` asserts that the pass turns one graph into the other."""
    return gerewrite_kit.rewrites


@pytest.fixture
def declines(gerewrite_kit: Kit) -> Any:
    """`declines(a_pass, graph, because="...")` asserts that the pass leaves a graph alone, for that reason."""
    return gerewrite_kit.declines
