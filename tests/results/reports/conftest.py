import itertools
import json
import shutil

import pytest
from command_line import TINY
from command_line import fl_dp as fl_dp


@pytest.fixture(scope="session")
def real_run(tmp_path_factory):
    from fl_dp import run

    folder = tmp_path_factory.mktemp("real")
    return run(f"{TINY} dp.noise_multiplier=2 report=true hydra.run.dir={folder}").folder


@pytest.fixture
def stored(real_run, tmp_path):
    """Copies the real run under `runs/`, with a new seed and values at dotted keys changed."""
    numbers = itertools.count()

    def copy(changes=()):
        number = next(numbers)
        folder = shutil.copytree(real_run, tmp_path / "runs" / str(number))
        record = json.loads((folder / "result.json").read_text())
        for dotted, value in {"config.seed": number, **dict(changes)}.items():
            *parents, key = dotted.split(".")
            place = record
            for parent in parents:
                place = place[parent]
            place[key] = value
            if dotted in record["scores"]:
                record["scores"][dotted] = value
        (folder / "result.json").write_text(json.dumps(record))
        return folder

    return copy
