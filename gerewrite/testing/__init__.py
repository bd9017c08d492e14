"""The test kit. Names are imported on first use, since pytest loads this package in every run."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gerewrite.testing.graph_sources import Builder as Builder
    from gerewrite.testing.search import check_pass as check_pass
    from gerewrite.testing.soundness import assert_sound as assert_sound
    from gerewrite.testing.soundness import assert_valid as assert_valid
    from gerewrite.testing.strategies import models as models
    from gerewrite.testing.strategies import models_for as models_for

_HOMES = {
    "Builder": "graph_sources",
    "assert_sound": "soundness",
    "assert_valid": "soundness",
    "check_pass": "search",
    "models": "strategies",
    "models_for": "strategies",
}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'gerewrite.testing' has no attribute {name!r}")
        try:
            return getattr(importlib.import_module(f"gerewrite.testing.{_HOMES[name]}"), name)
        except ModuleNotFoundError as error:
            error.add_note("the test kit needs an extra: pip install 'gerewrite[testing]'")
            raise

    def __dir__() -> list[str]:
        return __all__
