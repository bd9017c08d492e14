# The public names. Type checkers read this file, and so does `__init__.py`.

from .graph_sources import Builder as Builder
from .search import Tally as Tally
from .search import check_pass as check_pass
from .soundness import assert_sound as assert_sound
from .soundness import assert_valid as assert_valid
from .strategies import models as models
from .strategies import models_for as models_for
