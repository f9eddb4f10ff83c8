"""Notes are stored as codes with values, and nothing is decided by their wording."""

import json
import pickle
from dataclasses import replace

import pytest
from command_line import fl_dp as fl_dp
from experiments.runs.run_cases import interrupt_after, record_in, resume, start

from fl_dp.base.notes import KINDS, Note

SECRET = "dp.secure_rng=true dp.target_epsilon=3"


def reword_everything(monkeypatch):
    for code, kind in KINDS.items():
        monkeypatch.setitem(KINDS, code, replace(kind, text=f"Other words for {code}."))


def test_a_note_keeps_its_code_and_values_wherever_it_travels():
    note = Note("large_delta", delta="0.1", units="20 clients")
    stored = Note.from_json(json.loads(json.dumps(note.as_json())))
    for copy in (stored, pickle.loads(pickle.dumps(note))):
        assert (copy, copy.code, copy.values) == (note, "large_delta", note.values)


def test_a_result_has_a_note_for_each_caveat_and_warning(tmp_path):
    start(tmp_path, f"{SECRET} partition.alpha=1")
    stored = record_in(tmp_path)
    notes = list(map(Note.from_json, stored["notes"]))
    assert set(notes) == {*stored["caveats"], *stored["warnings"]}
    assert "idle" in {note.code for note in notes}


def test_a_resumed_runs_noise_does_not_follow_the_wording(tmp_path, monkeypatch):
    reword_everything(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        start(tmp_path, SECRET, on_round=interrupt_after(2))
    began = record_in(tmp_path)["noise_multiplier"]
    monkeypatch.setattr("fl_dp.privacy.planning.least_noise", lambda *_: 2 * began)
    assert resume(tmp_path).noise_multiplier == began


@pytest.mark.parametrize(("partition", "code"), [("iid", 0), ("shards", 2)])
def test_nor_does_the_bar_on_export(fl_dp, tmp_path, monkeypatch, partition, code):
    reword_everything(monkeypatch)
    start(tmp_path / "run", f"{SECRET} partition={partition}")
    assert fl_dp("export run out").code == code


def test_a_note_of_a_later_version_bars_export(fl_dp, tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setitem(KINDS, "novel", KINDS["one_run"])
        later.setattr("fl_dp.experiments.loop.warnings_for", lambda plan: [Note("novel")])
        start(tmp_path / "run", SECRET)
    ended = fl_dp("export run out")
    assert ended.code == 2 and "Upgrade fl-dp" in ended.err
