"""`nodes.json`: who holds each place in a run's account, so that it can resume with a node gone.

The checkpoint's fingerprint covers the same facts, so a wrong file cannot move anyone's spending.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field

from fl_dp.atomic import write_text
from fl_dp.config.schema import Section, validated
from fl_dp.errors import InputError
from fl_dp.results.folder import PLACES

FORMAT = 1


@dataclass(frozen=True)
class Places(Section):
    """Places follow the rising order of the ids."""

    nodes: list[Annotated[int, Field(ge=0)]]
    # By id, under `dp_sgd`. A node that is not here is asked.
    examples: dict[int, Annotated[int, Field(ge=0, lt=2**31)]] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        write_text(folder / PLACES, json.dumps({"format": FORMAT, **asdict(self)}) + "\n")


def read_places(folder: Path, count: int) -> Places | None:
    """None for a run that kept no such file."""
    path = folder / PLACES
    try:
        values = json.loads(path.read_bytes())
        if not isinstance(values, dict) or (found := values.pop("format", None)) is None:
            raise InputError("format is missing.")
        if found != FORMAT:
            raise InputError(f"format={found!r} is unknown, and may need a later fl-dp.")
        places = validated(Places, values)
        if not len(places.nodes) == len(set(places.nodes)) == count:
            raise InputError(f"nodes must hold the {count} different ids of the run.")
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise InputError(
            f"resume: cannot use {path}: {error} Correct it, or delete it and resume with all of "
            "the run's nodes online."
        ) from None
    return places


def how_to_name_nodes(folder: Path) -> str:
    return (
        f'To resume without some of its nodes, write {{"format": {FORMAT}, "nodes": [ID, ...]}} '
        f"to {folder / PLACES}, with the ids of all that began the run: `flwr supernode list "
        '--verbose` shows them. Under dp=dp_sgd add "examples": {"ID": COUNT} for each one gone.'
    )
