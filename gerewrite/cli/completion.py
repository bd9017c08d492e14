"""Tab completion, through argcomplete."""

from __future__ import annotations

import argparse

from argcomplete.finders import CompletionFinder
from argcomplete.shell_integration import shellcode

from gerewrite.cli.output import Result


def completion(arguments: argparse.Namespace) -> Result:
    """`gerewrite completion`."""
    script = shellcode(["gerewrite"], shell=arguments.shell)
    return Result({"script": script}, script)


def complete(parser: argparse.ArgumentParser) -> None:
    """Answer the shell, and exit."""
    for group in parser._actions:  # noqa: SLF001
        if not isinstance(group.choices, dict):
            continue
        for command in group.choices.values():
            for action in command._actions:  # noqa: SLF001
                if action.dest in ("passes", "skip"):
                    action.completer = _passes
    CompletionFinder()(parser)


def _passes(**_: object) -> list[str]:
    """The installed ones only: pressing Tab must not run a file that is named on the line."""
    from gerewrite.plugins.registry import Registry

    return sorted({each.item.name for each in Registry([]).visible()})
