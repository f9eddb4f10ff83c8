"""The built-in algorithms as a config names them, which is all that a plan needs. No torch here."""

from typing import Any

from fl_dp.base.config.schema import Config
from fl_dp.base.errors import InputError
from fl_dp.base.factories import builtin_name

# Whether the server needs only the sum of the replies. Runs ask the algorithm itself.
BUILT_IN_SUMS = {"fedavg": True, "scaffold": True, "trimmed_mean": False, "median": False}


def builtin_algorithm(config: Config) -> tuple[str | None, dict[str, Any]]:
    """Return the chosen built-in's name and its checked arguments, or None for a user's own."""
    settings = dict(config.algorithm or {"name": "fedavg"})
    trims = settings.get("name") == "trimmed_mean" and "trim" in settings
    arguments = {"trim": checked_trim(settings.pop("trim"))} if trims else {}
    return builtin_name("algorithm", settings, BUILT_IN_SUMS), arguments


def checked_trim(trim: float) -> float:
    if isinstance(trim, bool) or not isinstance(trim, int | float) or not 0 <= trim < 0.5:
        raise InputError(
            f"algorithm.trim={trim!r} is not valid. It must be at least 0 and below 0.5."
        )
    return trim
