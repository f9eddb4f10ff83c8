"""`fl-dp policy`: check a node's policy and data before it serves.

A node that serves cannot refuse over a fault in its data, as the server would learn of it.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

from fl_dp.deployment.policy import read_policy


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="fl-dp policy", description="Check a node's policy and its data, and show both."
    )
    parser.add_argument("path", type=Path, metavar="PATH", help="the policy file")
    policy = read_policy(parser.parse_args(arguments).path)
    from fl_dp.deployment.examples import read_examples

    examples = read_examples(Path(policy.data), policy)
    for key, value in (asdict(policy) | {"examples": len(examples)}).items():
        text = ", ".join(map(str, value)) if isinstance(value, list) else value
        print(f"{key:<14}{text or 'none'}")
    return 0
