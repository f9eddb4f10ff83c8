"""How large a user's own data may be. All of it is held in memory."""

from fl_dp.errors import InputError

LIMITS = {
    "rows": 20_000_000,
    "columns": 50_000,
    "classes": 10_000,
    "categories": 1_000,
    # Examples times the inputs of one: 8 GB in float32.
    "values": 2_000_000_000,
}


def check_limit(what: str, count: int, source: str, remedy: str) -> None:
    if count > LIMITS[what]:
        raise InputError(
            f"{source} has at least {count:,} {what}, and the limit is {LIMITS[what]:,}. {remedy}"
        )
