"""Makes the settings of a run from its options."""

from __future__ import annotations

import types
from pathlib import Path
from typing import Any

from gerewrite.analysis.samples import read_samples
from gerewrite.options import Checks, as_names
from gerewrite.plugins.registry import Loader
from gerewrite.rewrite.failure_files import FailureFiles
from gerewrite.rewrite.pass_frame import Settings
from gerewrite.targets.choice import choose_target
from gerewrite.verify.checks import CheckSettings


def check_settings(options: Checks) -> CheckSettings:
    """How changes are checked. Reads the samples that are files."""
    return CheckSettings(
        verify=options["verify"],
        required=options["require_verified"],
        samples=read_samples(options["samples"]),
        assume=as_names(options["assume"]),
    )


def run_settings(options: Any, plugins: Loader) -> Settings:
    """How passes are run. `options` has those of `Select`, and may have those of `Run`."""
    failure_folder = options.get("save_failure")
    return Settings(
        checks=check_settings(options),
        target=choose_target(options, plugins, may_lower_opset=options.get("opset") is not None),
        skip_errors=options.get("on_error") == "skip",
        options=types.MappingProxyType(dict(options["options"] or {})),
        failure_files=FailureFiles(None if failure_folder is None else Path(failure_folder)),
    )
