"""`join`: one model that runs two, one after the other."""

from __future__ import annotations

from typing import Unpack

from gerewrite.commands.keywords import takes
from gerewrite.ir.model import Model
from gerewrite.options import Checks
from gerewrite.run.settings import check_settings
from gerewrite.transforms.connections import Connect
from gerewrite.transforms.join import checked_join


@takes(Checks)
def join(a: Model, b: Model, connect: Connect | None = None, **options: Unpack[Checks]) -> Model:
    """A new model that runs `a`, then `b`. It is checked against the two, which stay as they are.

    `connect` maps an output or an input of `a` to the input of `b` that it feeds, or to several. Other outputs feed
    the inputs that have their names, and so then do inputs. Failing all that, outputs feed by position if no other
    pairing fits the types.
    What is not connected is an input or an output of the result.
    """
    return checked_join(a, b, connect or {}, check_settings(options)).model
