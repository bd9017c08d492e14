"""Saves the input on which a rewrite was refused, with both sides of its region, so that it can be replayed."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING

from gerewrite.errors import WriteError
from gerewrite.files import output_files
from gerewrite.ir.desc import Array

if TYPE_CHECKING:
    from gerewrite.verify.verdict import Verdict

_MAX_NAME = 60


class FailureFiles:
    """Each pass gets a folder under `folder`, for its first refusal. Without a `folder`, nothing is written."""

    def __init__(self, folder: Path | None = None) -> None:
        if folder is not None and folder.exists() and not folder.is_dir():
            raise WriteError(f"{folder}: cannot save a failure there: it is not a folder")
        self._folder = folder
        self._saved: set[str] = set()

    def save_region(self, pass_name: str, verdict: Verdict) -> str:
        """Returns the end of an error message, which says how to replay the files."""
        from gerewrite.verify.rewrites.counterexample import AFTER, BEFORE, INPUTS, replay_files

        if verdict.sides is None or (folder := self._new_folder(pass_name)) is None:
            return ""
        names = {number: leaf.name for number, leaf in enumerate(verdict.leaves) if not leaf.is_const}
        _write(folder, replay_files(verdict, names))
        paths = [str(folder / name) for name in (BEFORE, AFTER, INPUTS)]
        return "; to replay: " + shlex.join(["gerewrite", "diff", *paths[:2], "--values", "--sample", paths[2]])

    def save_model_inputs(self, pass_name: str, inputs: Mapping[str, Array]) -> str:
        """The same for a difference in the whole model, which needs only its inputs."""
        from gerewrite.verify.rewrites.counterexample import INPUTS, as_npz

        if (folder := self._new_folder(pass_name)) is None:
            return ""
        _write(folder, {INPUTS: as_npz(inputs)})
        return "; to replay, add " + shlex.join(["--sample", str(folder / INPUTS)])

    def _new_folder(self, pass_name: str) -> Path | None:
        name = re.sub(r"[^\w-]", "_", pass_name)[:_MAX_NAME] or "pass"
        if self._folder is None or name in self._saved:
            return None
        self._saved.add(name)
        return self._folder / name


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WriteError(f"{folder}: cannot save a failure there: {error.strerror}") from None
    for name, content in files.items():
        output_files.write_file(folder / name, methodcaller("write", content))
