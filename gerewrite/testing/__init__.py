"""The test kit. `__init__.pyi` lists its names. Each is imported on first use, since pytest loads this in every run."""

from typing import Any

import lazy_loader

_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    try:
        return _import_name(name)
    except ModuleNotFoundError as error:
        error.add_note("the test kit needs an extra: pip install 'gerewrite[testing]'")
        raise
