"""What a run of passes did."""

from __future__ import annotations

import dataclasses
import math
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from gerewrite.errors import plural, printable

if TYPE_CHECKING:
    from gerewrite.verify import Verdict

UNCHECKED = "numeric checks are off"
NO_PASS = "no pass that claims to preserve values has run"
# A remark's text names this many of its nodes.
_NAMED = 2


class Caveats(NamedTuple):
    """What a rewrite that stays has relied on."""

    assumptions: Sequence[str] = ()
    # Whether it holds for all inputs, so that samples are no caveat either.
    is_proved: bool = False
    # Or else, whether it holds in exact arithmetic, so that samples stand only for rounding.
    is_proved_over_reals: bool = False

    @property
    def proofs(self) -> dict[str, bool]:
        """The keywords of `PassReport.count`."""
        return {"is_proved": self.is_proved, "is_proved_over_reals": self.is_proved_over_reals}


@dataclass
class Remark:
    """A line that a pass has added to its report. A node without a name goes by that of its result."""

    text: str
    nodes: list[str] = field(default_factory=list)

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __str__(self) -> str:
        more = f" and {len(self.nodes) - _NAMED:,} more" if len(self.nodes) > _NAMED else ""
        names = ", ".join(map(repr, self.nodes[:_NAMED]))
        return f"{self.text}: {names}{more}" if names else self.text


def assume_flags(texts: Sequence[str]) -> str:
    """Assumptions, as they can be pasted into a shell."""
    return printable(" ".join(f"--assume {shlex.quote(text)}" for text in texts))


def advice_to_assume(texts: Sequence[str]) -> str:
    """The end of a message about something that these assumptions rule out."""
    return f"; if that cannot happen, say {assume_flags(texts)}" if texts else ""


@dataclass
class Waiting:
    """Rewrites that would be made with these further assumptions. `passes` counts them by the name of their pass."""

    assume: list[str]
    passes: dict[str, int]

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __str__(self) -> str:
        count = sum(self.passes.values())
        named = ", ".join(f"{number:,} of {name}" for name, number in self.passes.items())
        verb = "waits" if count == 1 else "wait"
        return f"{plural(count, 'rewrite')} ({named}) {verb} for {assume_flags(self.assume)}"


@dataclass
class PassReport:
    """One pass at one stage. Fields can also be read as items, as in the JSON.

    `verified` and `unverified` add up to `applied` for a pass that claims to preserve values;
    for another there are no numbers to check, and both are 0.
    """

    name: str
    stage: str
    matched: int = 0
    applied: int = 0
    verified: int = 0
    unverified: int = 0
    undone: int = 0
    preserves: str = "values"
    # Why rewrites are unverified, with a count for each reason.
    reasons: dict[str, int] = field(default_factory=dict)
    # Why each undone rewrite was undone, and remarks on the pass.
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = field(default=0.0, compare=False)
    # What its rewrites have relied on that the model does not enforce.
    assumptions: list[str] = field(default_factory=list)
    # How many of the `verified` rewrites hold for all inputs, and not only on samples.
    proved: int = 0
    # How many of the others are proved in exact arithmetic, and sampled for rounding.
    proved_over_reals: int = 0
    # What the pass itself has to say, through `Context.remark`. Unlike notes, these are no warnings.
    remarks: list[Remark] = field(default_factory=list)
    # The assumptions that might let it rewrite where it has declined, or has been undone.
    wanted: list[str] = field(default_factory=list)

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def clear(self) -> None:
        """Forget a run that has been undone."""
        self.matched = self.applied = self.verified = self.unverified = self.undone = 0
        self.proved = self.proved_over_reals = 0
        self.reasons, self.errors, self.notes, self.assumptions = {}, [], [], []
        self.remarks, self.wanted = [], []

    def extend(self, later: PassReport) -> None:
        """Add a later run. It has met again the sites that declined or failed in this one."""
        self.matched = self.applied + later.matched
        self.errors = list(dict.fromkeys((*self.errors, *later.errors)))
        self.notes = list(dict.fromkeys((*self.notes, *later.notes)))
        self.assumptions = list(dict.fromkeys((*self.assumptions, *later.assumptions)))
        self.remarks = [*self.remarks, *(each for each in later.remarks if each not in self.remarks)]
        self.wanted = later.wanted
        self.undone = max(self.undone, later.undone, len(self.errors))
        self.applied += later.applied
        self.verified += later.verified
        self.proved += later.proved
        self.proved_over_reals += later.proved_over_reals
        self.unverified += later.unverified
        self.seconds += later.seconds
        self.reasons = dict(Counter(self.reasons) + Counter(later.reasons))

    def count(
        self, unverified_because: str | None, *, is_proved: bool = False, is_proved_over_reals: bool = False
    ) -> None:
        """Count one rewrite that has been applied."""
        self.applied += 1
        if unverified_because:
            self.unverified += 1
            self.reasons[unverified_because] = self.reasons.get(unverified_because, 0) + 1
        elif self.preserves == "values":
            self.verified += 1
            self.proved += is_proved
            self.proved_over_reals += is_proved_over_reals

    def want(self, assume: Sequence[str]) -> None:
        """Note the assumptions for lack of which a site is left as it is."""
        self.wanted += [text for text in assume if text not in self.wanted]

    def note(self, caveats: Caveats) -> None:
        """Add what a rewrite comes with."""
        if caveats.assumptions:
            self.assumptions = list(dict.fromkeys((*self.assumptions, *caveats.assumptions)))

    def __str__(self) -> str:
        return "\n  ".join([self._counts(), *map(str, self.remarks)])

    def _counts(self) -> str:
        if not self.applied and not self.undone:
            return f"{self.name}: " + (
                f"matched {plural(self.matched, 'site')}, and declined at each" if self.matched else "matched nothing"
            )
        parts = [f"{plural(self.applied, 'rewrite')} applied"]
        if self.preserves != "values":
            parts.append(f"{self.preserves} checked")
        parts += [f"{count:,} {word}" for word in ("verified", "unverified", "undone") if (count := self[word])]
        reasons = "".join(f"\n  {count:,} unverified: {reason}" for reason, count in self.reasons.items())
        return f"{self.name}: {', '.join(parts)}{reasons}"


@dataclass
class ModelCheck:
    """The whole model before and after. `verdict` is "equal", "different", "unverified" or "not run"."""

    verdict: str = "not run"
    detail: str = ""
    # The inputs that it was run on: how many of the user's samples, and how many random ones.
    samples: int = 0
    drawn: int = 0
    # The share of its operators that were compared, from 0 to 1. Those that cannot be run are left out.
    share: float = 0.0

    @classmethod
    def of(cls, verdict: Verdict) -> ModelCheck:
        """The summary of what `check_model` has found."""
        if verdict.different:
            return cls("different", verdict.different)
        counts = {"sample": verdict.samples, "random input": verdict.runs}
        inputs = " and ".join(plural(count, noun) for noun, count in counts.items() if count)
        detail = verdict.unverified or f"on {inputs}"
        if verdict.lacks_weights and inputs:
            detail += ", with random numbers for the weights that the file lacks"
        share = verdict.share if inputs else 0.0
        if 0 < share < 1:
            left_out = printable(", ".join(verdict.left_out))
            detail += f"; {math.floor(100 * share)}% of the operators were compared, without {left_out}"
        return cls("unverified" if verdict.unverified else "equal", detail, verdict.samples, verdict.runs, share)

    @classmethod
    def least_sure(cls, checks: Sequence[ModelCheck], if_none: str = "") -> ModelCheck:
        """One answer for the checks of several steps. `if_none` says why there are none."""
        ranks = ("different", "unverified", "not run", "equal")
        return min(
            checks,
            key=lambda check: (ranks.index(check.verdict), check.share, -check.samples - check.drawn),
            default=cls("not run", if_none),
        )

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __str__(self) -> str:
        return f"{self.verdict} ({self.detail})"


@dataclass
class Report:
    """What `apply` and `optimize` return: one entry in `passes` for each pass and stage, in running order."""

    passes: list[PassReport] = field(default_factory=list)
    # The operators by type, without inputs, constants and outputs.
    ops_before: dict[str, int] = field(default_factory=dict)
    ops_after: dict[str, int] = field(default_factory=dict)
    # The dump files that were written.
    dumps: list[str] = field(default_factory=list)
    # What rewrites have relied on that the model does not enforce, as sentences.
    assumptions: list[str] = field(default_factory=list)
    model_check: ModelCheck = field(default_factory=ModelCheck)
    # What ran the checks and folded the constants, with its version.
    runtime: str = "none"
    # The rewrites that were left out for lack of an assumption.
    waiting: list[Waiting] = field(default_factory=list)
    # What the target has to say of the result, such as the command that compiles it.
    notes: list[str] = field(default_factory=list)

    def totals(self) -> list[PassReport]:
        """One entry for each pass, over all the stages at which it ran."""
        totals: dict[str, PassReport] = {}
        for entry in self.passes:
            if entry.name in totals:
                totals[entry.name].extend(entry)
            else:
                totals[entry.name] = dataclasses.replace(entry)
        return list(totals.values())

    def fusion_result(self) -> dict[str, Any]:
        """The content of GE's `fusion_result.json`."""
        counts = {
            entry.name: {"effect_times": str(entry.applied), "match_times": str(entry.matched)}
            for entry in sorted(self.totals(), key=lambda entry: entry.name)
            if entry.matched
        }
        return {"session_and_graph_id_0_0": {"graph_fusion": counts}}

    def to_dict(self) -> dict[str, Any]:
        """The report as `--json` prints it."""
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        return "\n".join(map(str, self.totals()))
