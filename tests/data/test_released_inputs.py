"""Checkpoints fingerprint the inputs, so files that 0.1.0 read must give them bit for bit."""

import hashlib
import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fl_dp.base.config.schema import DataConfig
from fl_dp.data.choice import load_data

EXPECTED = Path(__file__).parents[1] / "fixtures" / "inputs_v0.1.json"
ROWS = np.arange(40)
# No generator, whose stream a new NumPy may change.
WAVE = ROWS * 7919 % 101
PIXELS = (np.arange(40 * 6 * 8 * 4) ** 2 % 251).astype(np.uint8).reshape(40, 6, 8, 4)
TABLE = pd.DataFrame(
    {
        "dose": WAVE / 7,
        "tiny": (WAVE - 50) * 1e-9 / 3,
        "time": 10**15 + WAVE,
        "ward": np.array(["north", "South", "south", "a, b"])[WAVE % 4],
        "smoker": WAVE % 3 == 0,
        "y": ROWS % 3 * 5,
    }
)
NUMBERS = TABLE[["dose", "time", "y"]]
CSV = TABLE.to_csv(index=False, lineterminator="\n")
YEARS = NUMBERS.set_axis(["2019", "2020", "2021"], axis=1)
TEXTS = {
    "plain": (CSV, {}),
    "unscaled": (CSV, {"normalize": False}),
    "index": (TABLE.to_csv(), {}),
    "tabs": (TABLE.to_csv(index=False, sep="\t", quoting=1), {}),
    "spaces before quotes": (TABLE.to_csv(index=False, quoting=2).replace(',"', ', "'), {}),
    "uneven ends": (CSV.replace("0\n", "0,,\n"), {}),
    "title and repeats": (f'"Two\nlines"\n\n{CSV},,\n{CSV}', {}),
    "decimal commas": (TABLE.to_csv(index=False, sep=";", decimal=","), {"decimal": "comma"}),
    "as written": (CSV, {"categorical": ["ward", "y"], "validation": 0.25}),
    "clients": (CSV, {"client": "ward", "ignore": ["tiny"]}),
    "numbered columns": (NUMBERS.set_axis(range(3), axis=1).to_csv(index=False), {"label": "2"}),
    "years": (YEARS.to_csv(index=False), {"label": "2021"}),
    "padded numbers": (TABLE.assign(n=[f"{n:03}" for n in WAVE % 9]).to_csv(index=False), {}),
}
FRAMES = {
    "typed": TABLE,
    "all text": TABLE.astype(str),
    "numbers as text": TABLE.astype({"dose": str}),
    "narrow": TABLE.astype({"dose": "float32", "time": "Int64", "ward": "category"}),
    "decimals": TABLE.assign(dose=[Decimal(int(n)) / 100 for n in WAVE]),
    "unnamed index": TABLE.set_axis(list(ROWS**2)),
}
ARRAYS = {
    "float64": (TABLE[["dose", "time"]].to_numpy(), {}),
    "float32": (PIXELS[:, 0, 0].astype(np.float32) / 3, {}),
    "one column": (WAVE / 3, {}),
    "sequences": (PIXELS[:, 0].astype(np.int16), {}),
    "tokens": (PIXELS[:, 0, 0].astype(np.int16), {"normalize": False}),
    "grey": (PIXELS[..., 0], {}),
    "colour": (PIXELS[..., :3], {}),
    "volumes": (PIXELS[:, :, :, [0, 1, 2, 3, 0]], {"normalize": False}),
    "constant": (np.full((40, 2), 0.1, np.float32), {}),
}
IMAGES = {
    "L": ("L", {}),
    "RGB": ("RGB", {"normalize": False}),
    "RGBA": ("RGBA", {"image_size": 5}),
    "1": ("1", {}),
}
CASES = [
    f"{kind}: {name}"
    for kind, names in {"csv": TEXTS, "parquet": FRAMES, "npz": ARRAYS, "png": IMAGES}.items()
    for name in names
]


def written(case, folder):
    kind, name = case.split(": ")
    path, keys = folder / f"set.{kind}", {"label": "y"}
    if kind == "csv":
        path.write_bytes(TEXTS[name][0].encode())
        keys |= TEXTS[name][1]
    elif kind == "parquet":
        FRAMES[name].to_parquet(path)
    elif kind == "npz":
        np.savez(path, x=ARRAYS[name][0], y=ROWS % 3)
        keys |= ARRAYS[name][1]
    else:
        mode, keys = IMAGES[name]
        for row in range(12):
            (path / str(row % 3 * 5)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(PIXELS[row]).convert(mode).save(path / f"{row % 3 * 5}/{row}.png")
    return DataConfig(name="file", path=str(path), stratify=True, **keys)


def digest(data):
    arrays = [
        t.numpy() for part in (data.train, data.held_out) for t in (part.inputs, part.targets)
    ]
    owners = None if data.owners is None else data.owners.tolist()
    facts = [(a.shape, str(a.dtype), a.tobytes()) for a in arrays], data.classes, owners
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_the_inputs_are_as_released(tmp_path, case):
    assert digest(load_data(written(case, tmp_path))) == json.loads(EXPECTED.read_text())[case]
