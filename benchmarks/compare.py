"""fl-dp's engines beside their peers and the floor, and how they scale. Run it on an idle machine.

`compare.py [SECTION ...]` runs only those sections. Each contender gets a process of its own.
"""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from functools import partial
from pathlib import Path

from fl_dp.flower.guard import quiet_environment

HERE = Path(__file__).parent
PFL = "pfl==0.6.0"
# Enough for the workers to have started before the half that is timed.
AUTO_ROUNDS = {"mlp": 240, "cnn": 44}

Figures = dict[str, float]


def pfl_python() -> str:
    """pfl pins an older dp-accounting, so it gets an environment that shares only what is left."""
    home = HERE / ".venv-pfl"
    python = str(home / "bin" / "python")
    if not (home / "ready").exists():
        venv.create(home, with_pip=True, symlinks=True)
        packages = next(home.glob("lib/*/site-packages"))
        (packages / "project.pth").write_text(f"{sysconfig.get_path('purelib')}\n{HERE.parent}\n")
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "--no-warn-conflicts", PFL], check=True
        )
        (home / "ready").touch()
    return python


def measure(script: str, arguments: str, python: str = sys.executable) -> Figures:
    with quiet_environment() as environment:
        command = [python, str(HERE / script), *arguments.split()]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{script} {arguments} failed:\n{done.stderr[-3000:]}")
    figures = json.loads(next(s for s in done.stdout.splitlines()[::-1] if s.startswith("{")))
    details = "".join(f", {key} {figures[key]}" for key in ("threads", "engine") if key in figures)
    print(
        f"  {script} {arguments}: {figures['seconds'] * 1000:,.0f} ms, "
        f"peak {figures['peak_mb']:,.0f} MB{details}",
        flush=True,
    )
    return figures


def ratio(title: str, upper: Figures, lower: Figures, key: str = "seconds") -> None:
    print(f"{title}: {upper[key] / lower[key]:.2f}", flush=True)


def fastest(contenders: list[Figures]) -> Figures:
    return min(contenders, key=lambda figures: figures["seconds"])


def against_pfl(model: str, trusts: tuple[str, ...] = ("central",)) -> None:
    floor = measure("floor.py", model)
    for trust in trusts:
        peer, name = measure("peer_pfl.py", f"{model} {trust}", pfl_python()), f"{model}, {trust}"
        settings = f"{model} dp.trust={trust}"
        auto = measure("ours.py", f"{settings} engine=auto rounds={AUTO_ROUNDS.get(model, 14)}")
        ratio(f"{name}: pfl / auto", peer, auto)
        ratio(f"{name}: auto / floor", auto, floor)
        ratio(f"{name}: pfl / inprocess", peer, measure("ours.py", f"{settings} engine=inprocess"))


def against_flower() -> None:
    stock = fastest(
        [measure("peer_flower.py", str(n)) for n in sorted({1, min(2, os.cpu_count() or 1)})]
    )
    ours = measure("ours.py", "mlp engine=flower")
    ratio("mlp: Flower's stock simulation / flower", stock, ours)


def against_opacus() -> None:
    peer = fastest([measure("peer_opacus.py", mode) for mode in ("hooks", "ghost")])
    ratio("cnn: Opacus / dp_sgd", peer, measure("ours.py", "cnn dp=dp_sgd"))


def scaling() -> None:
    for settings, cohort, rounds in (
        ("mlp engine=auto", 100, (AUTO_ROUNDS["mlp"], 36)),
        ("resnet engine=auto", 20, (16, 5)),
        ("mlp engine=inprocess", 100, (7, 4)),
    ):
        small, large = (
            measure("ours.py", f"{settings} clients.per_round={times * cohort} rounds={count}")
            for times, count in zip((1, 10), rounds, strict=True)
        )
        ratio(f"{settings}: time for 10 times the cohort", large, small)
        ratio(f"{settings}: memory for 10 times the cohort", large, small, "peak_mb")
    for settings in ("mlp engine=batched rounds=21", "mlp engine=inprocess rounds=11"):
        # One example each, from 4,000 digits and from 60,000 images of the same size.
        few = measure("ours.py", f"{settings} data=mnist_5k clients.count=4000")
        many = measure("ours.py", f"{settings} clients.count=60000")
        ratio(f"{settings}: time for 15 times the clients, with the same cohort", many, few)


SECTIONS = {
    "mlp": lambda: against_pfl("mlp", ("central", "local")),
    **{
        model: partial(against_pfl, model)
        for model in ("cnn", "cifar_cnn", "resnet", "lstm", "transformer")
    },
    "flower": against_flower,
    "dp_sgd": against_opacus,
    "text": lambda: subprocess.run([sys.executable, str(HERE / "text.py")], check=True),
    "scaling": scaling,
}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
