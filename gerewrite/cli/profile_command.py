"""`gerewrite profile`."""

from __future__ import annotations

from argparse import Namespace

import gerewrite
from gerewrite.cli.output import Result, progress_display


def profile(arguments: Namespace) -> Result:
    """`gerewrite profile`."""
    with progress_display() as progress:
        if progress:
            progress(0, "measuring")
        found = gerewrite.profile(arguments.first, arguments.second, **arguments.keywords)
    return Result(found.to_dict(), found.text(everything=arguments.all))
