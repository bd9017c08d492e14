"""Write, test and apply graph passes for ONNX models and Ascend GE graphs.

`__init__.pyi` lists the public names. Each is imported on first use, so that importing the package costs nothing.
"""

import functools
import importlib

import lazy_loader

from gerewrite.ir import protocols

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

protocols.services = functools.cache(lambda: importlib.import_module("gerewrite._wiring"))
