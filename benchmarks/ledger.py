"""Does a report to a durable ledger cost more once the ledger is large? The target is under 2×.

python benchmarks/ledger.py [--folder ON_THE_DISK_TO_MEASURE]
"""

import argparse
import secrets
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from fl_dp import ClientLedger, RandomisedResponse

RANDOMISE = RandomisedResponse(categories=2**32, epsilon=1.0)
KEY = secrets.token_bytes(32)


def opened(path: Path) -> ClientLedger:
    return ClientLedger(RANDOMISE.epsilon, RANDOMISE.categories, "benchmark", KEY, path)


def fill(path: Path, entries: int) -> None:
    with opened(path) as ledger:
        # Only the filling skips the syncs. The timed ledger is opened anew, and syncs as usual.
        ledger._store._database.executescript(
            "PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY"
        )
        for cell in range(entries):
            ledger.report(cell, RANDOMISE)


def seconds_to_report(ledger: ClientLedger, cell: int) -> float:
    start = perf_counter()
    ledger.report(cell, RANDOMISE)
    return perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, nargs=2, default=[1_000, 100_000])
    parser.add_argument("--reports", type=int, default=200)
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    small, large = options.entries

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        ledgers = []
        for index, entries in enumerate(options.entries):
            path = Path(folder, f"{index}.sqlite")
            fill(path, entries)
            start = perf_counter()
            ledgers.append(opened(path))
            print(f"Open and verify {entries:,} entries: {(perf_counter() - start) * 1e3:.1f} ms")
        cells = range(max(small, large), max(small, large) + options.reports)
        for kind in ("new", "remembered"):
            # The two take turns, so that a slow spell of the disk falls on both.
            pairs = [[seconds_to_report(ledger, cell) for ledger in ledgers] for cell in cells]
            at_small, at_large = (median(column) for column in zip(*pairs, strict=True))
            print(
                f"Report a {kind} value: {at_small * 1e3:.3f} ms at {small:,} entries, "
                f"{at_large * 1e3:.3f} ms at {large:,}; ratio {at_large / at_small:.2f}"
            )
        for ledger in ledgers:
            ledger.close()


if __name__ == "__main__":
    main()
