"""Whether two computations give the same numbers. Each check answers with a `Verdict`.

`Checker` compares the two sides of one rewrite, `check_model` compares whole models, and `evaluate` runs a graph.
They are imported on first use, since the worker process is in this package too, and must start quickly.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
