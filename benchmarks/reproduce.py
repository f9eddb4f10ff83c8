"""Runs the presets over three seeds, and writes their table into docs/results.md.

`reproduce.py [PRESET ...]` runs only those. Finished runs under outputs/reproduce are kept and
interrupted ones go on, so delete that folder after changing a preset.
"""

import json
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from fl_dp.base.atomic import write_text
from fl_dp.privacy.guarantee import epsilon_text
from fl_dp.results.folder import CHECKPOINT, RESULT

ROOT = Path(__file__).parents[1]
# Tuning used another seed.
SEEDS = (0, 1, 2)


# With the published accuracy, where there is one.
PRESETS = {
    "central_eps3": "",
    "central_eps1": "",
    "banded_eps3": "",
    "optimised_eps3": "",
    "scattering_eps3": "",
    "tramer_boneh": "0.860",
    "tramer_boneh_scattering": "0.897",
}
HEADER = [
    "| Preset | Unit | Public ε | Server ε | z | Accuracy | Published |",
    "|---|---|---|---|---|---|---|",
]


def folder_of(preset: str, seed: int) -> Path:
    return ROOT / "outputs" / "reproduce" / preset / str(seed)


def finished(folder: Path) -> dict[str, Any] | None:
    path = folder / RESULT
    result = json.loads(path.read_text()) if path.exists() else {}
    return result if result.get("status") == "finished" else None


def train(preset: str, seed: int) -> None:
    folder = folder_of(preset, seed)
    overrides = [
        f"+experiment={preset}",
        "dp.secure_rng=false",
        f"seed={seed}",
        f"hydra.run.dir='{folder}'",
    ]
    if (folder / CHECKPOINT).exists():
        overrides.append(f"resume='{folder}'")
    if not finished(folder):
        subprocess.run([sys.executable, "-m", "fl_dp", *overrides], check=True)


def row(preset: str, results: list[Any]) -> str:
    accuracies = [result["accuracy"] for result in results]
    mean, privacy = statistics.mean(accuracies), results[0]["privacy"]
    cells = [
        f"`{preset}`",
        privacy["public"]["unit"],
        epsilon_text(privacy["public"]["epsilon"]),
        epsilon_text(privacy["server"]["epsilon"]),
        f"{results[0]['noise_multiplier']:g}",
        f"**{mean:.4f}** ± {statistics.stdev(accuracies):.4f}",
        PRESETS[preset],
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    for name in sys.argv[1:] or PRESETS:
        for number in SEEDS:
            train(name, number)
    runs = {name: [finished(folder_of(name, seed)) for seed in SEEDS] for name in PRESETS}
    table = "\n".join(HEADER + [row(name, found) for name, found in runs.items() if all(found)])
    print(table)
    if all(map(all, runs.values())):
        page = ROOT / "docs" / "results.md"
        text = re.sub(
            r"\| Preset \| Unit .*?\n\n", f"{table}\n\n", page.read_text(), count=1, flags=re.S
        )
        write_text(page, text)
