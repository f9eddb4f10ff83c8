"""fl-dp's engines beside their peers and the floor, and how they scale. Run it on an idle machine.

`compare.py [SECTION ...]` runs only those sections. Each contender gets a process of its own,
and those that are compared take turns. All use a GPU if there is one, and none does under
`CUDA_VISIBLE_DEVICES=`.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from turns import WAITING
from workload import DEVICE, SGD

from fl_dp.federation.engines.ray.guard import quiet_environment

HERE = Path(__file__).parent
PFL = "pfl==0.6.0"
# So that a turn of `engine=auto` is not much shorter than the others'.
AUTO_ROUNDS = {"mlp": 20, "cnn": 4, "gru": 4}
# On a CPU, its other mode takes several times as long on these.
OPACUS_MODES = {"residual_mlp": ("ghost",), "small_lstm": ("hooks",)}
SECRET = "dp.secure_rng=true"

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


class Contender:
    def __init__(self, line: str, environment: dict[str, str], ending: ExitStack) -> None:
        script, *arguments = line.split()
        python = pfl_python() if script == "peer_pfl.py" else sys.executable
        self._line, self.figures = line, Figures()
        self._errors = ending.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        command = [python, str(HERE / script), *arguments]
        self._process = subprocess.Popen(command, env=environment, text=True, bufsize=1, **pipes)
        ending.enter_context(self._process)
        ending.callback(self._process.terminate)

    def take_turn(self) -> None:
        print(file=self._process.stdin)
        self.wait()

    def wait(self) -> None:
        for line in self._process.stdout:
            if line == WAITING:
                return
            if line.startswith("{"):
                self.figures = json.loads(line)
        if self._process.wait() or not self.figures:
            self._errors.seek(0)
            sys.exit(f"{self._line} failed:\n{self._errors.read()[-3000:]}")

    def __str__(self) -> str:
        figures = self.figures
        details = "".join(f", {k} {figures[k]}" for k in ("threads", "engine") if k in figures)
        cost = f"{figures['seconds'] * 1000:,.0f} ms, peak {figures['peak_mb']:,.0f} MB"
        return f"  {self._line}: {cost}{details}"


def measure(*lines: str) -> list[Figures]:
    """Each of `lines` is a script with its arguments."""
    with quiet_environment() as environment, ExitStack() as ending:
        contenders = [Contender(line, environment, ending) for line in lines]
        for contender in contenders:
            contender.wait()
        while unfinished := [contender for contender in contenders if not contender.figures]:
            for contender in unfinished:
                contender.take_turn()
    print(*contenders, sep="\n", flush=True)
    return [contender.figures for contender in contenders]


def ratio(title: str, upper: Figures, lower: Figures, key: str = "seconds") -> None:
    print(f"{title}: {upper[key] / lower[key]:.2f}", flush=True)


def fastest(contenders: list[Figures]) -> Figures:
    return min(contenders, key=lambda figures: figures["seconds"])


def against_pfl(model: str, trusts: tuple[str, ...] = ("central",), noise: str = "") -> None:
    for trust in trusts:
        floor, peer, auto, inprocess = measure(
            f"floor.py {model}",
            f"peer_pfl.py {model} {trust}",
            f"ours.py {model} {AUTO_ROUNDS.get(model, 1)} dp.trust={trust} engine=auto {noise}",
            f"ours.py {model} 2 dp.trust={trust} engine=inprocess {noise}",
        )
        ratio(f"{model}, {trust}: pfl / auto", peer, auto)
        ratio(f"{model}, {trust}: auto / floor", auto, floor)
        ratio(f"{model}, {trust}: pfl / inprocess", peer, inprocess)


def against_flower() -> None:
    """One after another, since an idle Ray still takes some of the machine."""
    counts = sorted({1, min(2, os.cpu_count() or 1)})
    stock = fastest([measure(f"peer_flower.py {threads}")[0] for threads in counts])
    (ours,) = measure("ours.py mlp 1 engine=flower")
    ratio("mlp: Flower's stock simulation / flower", stock, ours)


def against_opacus(model: str) -> None:
    modes = (DEVICE.type == "cpu" and OPACUS_MODES.get(model)) or ("hooks", "ghost")
    floor, *peers, ours = measure(
        f"floor.py {model} dp_sgd",
        *(f"peer_opacus.py {model} {mode}" for mode in modes),
        f"ours.py {model} 1 dp=dp_sgd {SECRET}",
    )
    ratio(f"{model}: Opacus / dp_sgd", fastest(peers), ours)
    ratio(f"{model}: dp_sgd / floor", ours, floor)


def scaling() -> None:
    for model, engine, cohort in (
        ("mlp", "auto", 100),
        ("resnet", "auto", 20),
        ("mlp", "inprocess", 100),
    ):
        name, rounds = f"{model}, {engine}", AUTO_ROUNDS.get(model, 1) if engine == "auto" else 1
        small, large = measure(
            f"ours.py {model} {rounds} engine={engine} clients.per_round={cohort}",
            f"ours.py {model} {-(-rounds // 10)} engine={engine} clients.per_round={10 * cohort}",
        )
        ratio(f"{name}: time for 10 times the cohort", large, small)
        ratio(f"{name}: memory for 10 times the cohort", large, small, "peak_mb")
    for engine, rounds in (("auto", AUTO_ROUNDS["mlp"]), ("inprocess", 1)):
        line = f"ours.py mlp {rounds} engine={engine}"
        # One example each, from 4,000 digits and from 60,000 images of the same size.
        few, many = measure(
            f"{line} data=mnist_5k clients.count=4000", f"{line} clients.count=60000"
        )
        ratio(f"mlp, {engine}: time for 15 times the clients, with the same cohort", many, few)


SECTIONS = {
    "mlp": lambda: against_pfl("mlp", ("central", "local")),
    **{
        model: partial(against_pfl, model)
        for model in ("cnn", "cifar_cnn", "resnet", "lstm", "transformer")
    },
    "gru": lambda: against_pfl("gru", noise=SECRET),
    "flower": against_flower,
    **{f"dp_sgd_{model}": partial(against_opacus, model) for model in SGD},
    **{
        name: partial(subprocess.run, [sys.executable, HERE / f"{name}.py"], check=True)
        for name in ("text", "secure_sum")
    },
    "scaling": scaling,
}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
