"""Checks the keywords that say how passes are run."""

from __future__ import annotations

import types
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path

from gerewrite.analysis.samples import Samples as Samples
from gerewrite.analysis.samples import read_samples
from gerewrite.errors import UsageError, suggest
from gerewrite.rewrite.failure_files import FailureFiles
from gerewrite.rewrite.pass_frame import Settings
from gerewrite.rewrite.passes import TARGETS


def make_settings(
    options: Mapping[str, str] | None,
    verify: bool,
    on_error: str,
    samples: Samples = (),
    assume: str | Iterable[str] = (),
    require_verified: bool = True,
    target: str = "onnx",
    save_failure: str | PathLike[str] | None = None,
) -> Settings:
    """The settings for these keywords of `apply`. Reads the samples that are files."""
    if on_error not in ("stop", "skip"):
        raise UsageError(f"on_error is 'stop' or 'skip', not {on_error!r}")
    if target not in TARGETS:
        raise UsageError(f"the target is one of {', '.join(TARGETS)}, not {target!r}{suggest(str(target), TARGETS)}")
    return Settings(
        target=target,
        verify=verify,
        skip_errors=on_error == "skip",
        options=types.MappingProxyType(dict(options or {})),
        require_verified=require_verified,
        failure_files=FailureFiles(None if save_failure is None else Path(save_failure)),
        samples=read_samples(samples),
        assume=[assume] if isinstance(assume, str) else list(assume),
    )
