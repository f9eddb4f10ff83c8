"""The manual's pages and fenced blocks, and a reader who types those blocks in."""

import os
import re
import runpy
import subprocess
import sys
import types
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}

# Blocks that the tests cannot run: the page, how the block starts, and why not. Each test that a
# reason names covers the block instead.
NOT_RUN = [
    ("README.md", "make run", "installs; test_an_installed_copy_runs_in_an_empty_folder"),
    ("flower.md", "make flwr-run", "installs; test_flwr_run_matches_inprocess"),
    (
        "flower.md",
        "ray start",
        "several machines; test_both_nodes_train_clients_and_the_cluster_outlives_the_run",
    ),
    (
        "deployment.md",
        "make deploy-demo",
        "installs; test_the_demo_trains_and_shows_a_ledger",
    ),
    *(
        (
            "sites.md",
            f"fl-dp {command}",
            "several machines; test_the_pages_commands_lead_from_a_wheel_to_an_exported_model",
        )
        for command in ("server", "node", "submit")
    ),
    (
        "deployment.md",
        "flower-superlink",
        "several machines; test_nodes_train_from_their_own_tables_and_the_export_predicts_alone",
    ),
    (
        "audit.md",
        "fl-dp dp=none",
        "takes no shortcut; test_the_pages_overfitted_model_gives_its_members_away",
    ),
    ("studies.md", "pip install", "needs Slurm; test_a_parallel_sweep_matches_a_serial_one"),
]

# The shell does its own quoting, and hands each `fl-dp` command to this process, which has
# imported torch already.
_FORWARDING = """
fl-dp() {{ local code; printf '%s\\0' "$@" $'\\1' >&{requests}; read -r code <&{codes}; return $code; }}
"""  # noqa: E501


class Block(NamedTuple):
    page: str
    language: str
    text: str

    @property
    def file(self):
        """A block whose first line is a comment with a file's name is saved, and not run."""
        named = re.match(r"# (\w+\.(?:py|yaml|toml))\n", self.text)
        return named and named[1]

    @property
    def is_excused(self):
        return any(self.page == page and self.text.startswith(start) for page, start, _ in NOT_RUN)


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def blocks_of(page):
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", text_of(page), re.DOTALL | re.MULTILINE)
    return [Block(page, language, text) for language, text in found]


class Reader:
    """Follows pages in the working directory. Python blocks share one script, as on a page."""

    def __init__(self, monkeypatch):
        self.script = types.ModuleType("__main__")
        self.tests_passed = []
        self._monkeypatch = monkeypatch
        monkeypatch.setitem(sys.modules, "__main__", self.script)

    def follow(self, page, shortcuts=()):
        """`shortcuts` pairs a pattern with the overrides that commands which match it gain."""
        for number, block in enumerate(blocks_of(page)):
            if block.file:
                Path(block.file).write_text(block.text, encoding="utf-8")
            elif block.language == "python":
                self._python(block.text, Path(f"block_{number}.py").absolute())
            elif not block.is_excused:
                self._shell(block.text, shortcuts)

    def fl_dp(self, arguments):
        """The exit code of `python -m fl_dp`, run in this process."""
        self._monkeypatch.setattr(sys, "argv", ["fl-dp", *arguments])
        try:
            runpy.run_module("fl_dp", run_name="__main__")
        except SystemExit as stop:
            return stop.code or 0
        return 0

    def _python(self, source, path):
        path.write_text(source, encoding="utf-8")
        exec(compile(source, path, "exec"), vars(self.script))
        for name in re.findall(r"^def (test_\w+)", source, re.MULTILINE):
            getattr(self.script, name)()
            self.tests_passed.append(name)

    def _shell(self, source, shortcuts):
        (requests_out, requests_in), (codes_out, codes_in) = os.pipe(), os.pipe()
        script = _FORWARDING.format(requests=requests_in, codes=codes_out) + source
        shell = subprocess.Popen(["bash", "-euc", script], pass_fds=[requests_in, codes_out])
        os.close(requests_in)
        os.close(codes_out)
        with shell, open(requests_out, "rb", 0) as requests, open(codes_in, "wb", 0) as codes:
            request = b""
            while byte := requests.read(1):
                request += byte
                if request.endswith(b"\1\0"):
                    arguments, request = request.decode().split("\0")[:-2], b""
                    typed = " ".join(arguments)
                    for pattern, overrides in shortcuts:
                        arguments += overrides.split() if re.search(pattern, typed) else []
                    codes.write(f"{self.fl_dp(arguments)}\n".encode())
        assert shell.returncode == 0, f"This block exits {shell.returncode}:\n{source}"
