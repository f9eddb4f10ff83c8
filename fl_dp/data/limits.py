"""How large a user's own data may be. All of it is held in memory."""

from pathlib import Path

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


def check_table_size(path: Path, rows: int, columns: int) -> None:
    check_limit("columns", columns, str(path), "Keep only the columns that you need.")
    check_limit("rows", rows, str(path), "Use a sample of it.")
    check_limit("values", rows * columns, str(path), "Use fewer rows or columns.")
