"""The commands that say how two models, or a pattern and a model, differ."""

from __future__ import annotations

from argparse import Namespace

import numpy as np

from gerewrite.cli.models import load_input, pass_keywords, preparation_keywords, shapes_of
from gerewrite.cli.output import Result
from gerewrite.cli.pass_commands import progress_display
from gerewrite.commands import diff as diffing
from gerewrite.commands import explain as explaining
from gerewrite.errors import ReadError
from gerewrite.ir.desc import Array

# Without `--all`, this many sites are listed under each heading.
_SITES = 40


def explain(arguments: Namespace) -> Result:
    """`gerewrite explain`."""
    keywords = {**pass_keywords(arguments), **preparation_keywords(arguments), "assume": arguments.assume}
    model = load_input(arguments)
    found = [explaining.explain(model, name, **keywords) for name in arguments.passes]
    text = "\n\n".join(each.text(None if arguments.all else _SITES) for each in found)
    return Result({"passes": [each.to_dict() for each in found]}, text)


def diff(arguments: Namespace) -> Result:
    """`gerewrite diff`."""
    with progress_display() as progress:
        if progress:
            progress(0, "running both models" if arguments.values else "comparing")
        found = diffing.diff(
            arguments.first,
            arguments.second,
            values=arguments.values,
            inputs={name: _read_array(path) for name, path in arguments.inputs},
            samples=arguments.samples,
            assume=arguments.assume,
            shapes=shapes_of(arguments),
            tolerance=arguments.tolerance,
            node=arguments.node,
        )
    return Result(found.to_dict(), found.text(everything=arguments.all), 0 if found.equal else 1)


def _read_array(path: str) -> Array:
    try:
        array = np.load(path, allow_pickle=False)
    except OSError as error:
        raise ReadError(f"{path}: cannot read it: {error.strerror}") from None
    except (ValueError, EOFError, MemoryError):
        array = None
    if not isinstance(array, np.ndarray):
        raise ReadError(f"{path}: it is not an .npy file of numbers, or it is cut off")
    return array
