"""What became of each node that a round wanted, as `result.json` records it."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from fl_dp.notes import Note

# `unused` is a node that was willing, in a round that had too few others to go on.
Outcome = Literal["replied", "declined", "timed_out", "offline", "failed", "nonsense", "unused"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
ATTENDANCE_CAVEAT = Note("attendance")

Attendance = dict[str, Any]


def attendance_of(
    number: int, replied: int, others: Mapping[int, tuple[Outcome, str]]
) -> Attendance:
    """A count for each outcome, and the reason of each node that did not reply."""
    counts: dict[str, int] = {
        name: sum(outcome == name for outcome, _ in others.values()) for name in OUTCOMES
    }
    # As text, because a node's id has more digits than many readers of JSON keep.
    reasons = [
        {"node": str(node), "outcome": outcome, "reason": reason}
        for node, (outcome, reason) in sorted(others.items())
    ]
    return {"round": number, **counts, "replied": replied, "reasons": reasons}
