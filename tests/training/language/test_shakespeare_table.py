import runpy
from pathlib import Path

PLAY = r"""## SCENE I. A heath.

_Thunder. Enter two Witches_

**First Witch**
When shall we meet
In thunder?

**ALL**
_\[Aside]_
Fair is foul.

**ALL**
_\[They vanish]_
"""


def test_a_play_gives_its_speeches_without_their_directions(tmp_path):
    script = runpy.run_path(str(Path(__file__).parents[3] / "examples/shakespeare_table.py"))
    (tmp_path / "macbeth.md").write_text(PLAY)
    assert list(script["speeches"](tmp_path / "macbeth.md")) == [
        ("macbeth/First Witch", "When shall we meet\nIn thunder?"),
        ("macbeth/All", "Fair is foul."),
    ]
