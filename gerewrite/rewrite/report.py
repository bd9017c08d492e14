"""What a run of passes did."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from gerewrite.errors import plural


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

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def clear(self) -> None:
        """Forget a run that has been undone."""
        self.matched = self.applied = self.verified = self.unverified = self.undone = 0
        self.reasons, self.errors = {}, []

    def count(self, unverified_because: str | None) -> None:
        """Count one rewrite that has been applied."""
        self.applied += 1
        if unverified_because:
            self.unverified += 1
            self.reasons[unverified_because] = self.reasons.get(unverified_because, 0) + 1
        elif self.preserves == "values":
            self.verified += 1

    def __str__(self) -> str:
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
class Report:
    """What `apply` returns: one entry in `passes` for each pass, in running order."""

    passes: list[PassReport] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """The report as `--json` prints it."""
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        return "\n".join(map(str, self.passes))
