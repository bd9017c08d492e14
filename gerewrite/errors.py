"""Every error that gerewrite raises on purpose, and the wording they share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any


class GerewriteError(Exception):
    """Base of all errors. `exit_status` is what the command line exits with."""

    exit_status = 1

    def to_dict(self) -> dict[str, object]:
        """The error as `--json` prints it."""
        return {"error": str(self)}


class UsageError(GerewriteError):
    """The request itself is wrong: an unknown pass, a bad option."""

    exit_status = 2


class ReadError(GerewriteError):
    """A model or its weights cannot be read."""

    exit_status = 2


class WriteError(GerewriteError):
    """A model cannot be written to that place or in that format."""

    exit_status = 2


class PluginError(GerewriteError):
    """A plugin does not load, or defines a pass or hook wrongly."""

    exit_status = 2


class EditError(GerewriteError, RuntimeError):
    """A graph call was refused and changed nothing. A `RuntimeError`, as in GE."""


class SpellingError(EditError):
    """The graph's dialect or opset has no way to write this operator."""


class ArgumentError(GerewriteError, TypeError):
    """An argument is of the wrong kind. A `TypeError`, as in GE."""


class UnknownOperatorError(GerewriteError, AttributeError):
    """`op.X` names no operator."""


class SymbolicDimError(GerewriteError, TypeError):
    """A symbolic dim was used where only a number will do."""


class EvaluationError(GerewriteError):
    """Values cannot be computed: an input is missing, or an operator's meaning is not known."""


class RuntimeUnavailableError(GerewriteError):
    """The process in which models run cannot start, or is killed again and again. No pass or model is at fault."""

    exit_status = 2


class InferenceError(GerewriteError):
    """A shape function raised. That is a fault of gerewrite or of a plugin, and not of the model."""


class DynamicGraphError(GerewriteError):
    """A figure exists only for a static graph. The message names the node that makes this one dynamic."""


class InvariantError(GerewriteError):
    """Edits left the graph invalid, so it is not written."""


class LoweringError(InvariantError):
    """Some nodes cannot be lowered, so nothing was changed. `unsupported` has an entry for each, with the reason."""

    def __init__(self, message: str, unsupported: Sequence[Any] = (), obstacles: Mapping[Any, str] = {}) -> None:
        super().__init__(message)
        self.unsupported = unsupported
        # From a change of opset alone: the nodes that stand in its way, for lowering rules to try.
        self.obstacles = dict(obstacles)

    def to_dict(self) -> dict[str, object]:
        return {**super().to_dict(), "unsupported": [vars(entry) for entry in self.unsupported]}

    @classmethod
    def at_opset(cls, opset: int, obstacles: Mapping[Any, str]) -> LoweringError:
        """For nodes that cannot be written at an opset."""
        alike: dict[tuple[str, str], list[Any]] = {}
        for node, reason in obstacles.items():
            alike.setdefault((node.type, reason), []).append(node)
        lines = [f"{plural(len(obstacles), 'node')} cannot be written at opset {opset}:"]
        for (type, reason), nodes in sorted(alike.items(), key=lambda item: item[0]):
            which = nodes[0].label if len(nodes) == 1 else f"{len(nodes):,} {type}, such as {nodes[0].label}"
            lines.append(f"  {which}: {reason}")
        return cls("\n".join(lines), obstacles=obstacles)


class PassError(GerewriteError):
    """A pass raised, or broke what it must keep. Its edits have been undone."""

    def __init__(self, message: str, pass_name: str = "") -> None:
        super().__init__(message)
        self.pass_name = pass_name
        # For a change of values: the inputs that showed it, and both results.
        self.evidence: object = None
        # What the pass had done when it was refused; and from `view`, the page that shows it.
        self.attempt: Any = None
        self.page: Any = None


class UncoveredFaultError(PassError):
    """A pass was undone since it made a fault of the model show. The pass itself may well be right."""


class ModelCheckError(PassError):
    """A pass has changed the results of the whole model."""

    def to_dict(self) -> dict[str, object]:
        return {**super().to_dict(), "model_check": {"verdict": "different", "detail": str(self)}}


class NoMatchError(GerewriteError):
    """With `require_match`, a named pass has rewritten nothing. `report` is that of the whole run."""

    def __init__(self, complaints: Sequence[str], report: Any) -> None:
        super().__init__("; ".join(complaints))
        self.complaints = complaints
        self.report = report


class GerewriteWarning(UserWarning):
    """Something the user should know, though the work was done."""


def suggest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Return "; did you mean ...?" for the choice nearest to `word`, or "" if none is near."""
    import difflib

    by_folded = {choice.casefold(): choice for choice in sorted(choices)}
    close = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=cutoff)
    return f"; did you mean {by_folded[close[0]]!r}?" if close else ""


def printable(text: str) -> str:
    """Escape control characters, so that text from a model cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def plural(count: int, noun: str) -> str:
    """Return "1 node" or "2 nodes"."""
    if count == 1:
        return f"1 {noun}"
    ending = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,} {noun}{ending}"
