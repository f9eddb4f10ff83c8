import logging
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest

from fl_dp import BudgetExhausted, ClientLedger, RandomisedResponse
from fl_dp.base.errors import InputError

KEY = b"a device's secret key"


@pytest.fixture(params=["memory", "disk"])
def ledger(request, tmp_path):
    path = tmp_path / "ledger" if request.param == "disk" else None
    with ClientLedger(0.5, 2, "monday", KEY, path) as ledger:
        yield ledger


def never(cell):
    pytest.fail("The randomiser ran without a charge.")


def test_a_value_is_randomised_and_charged_once(ledger):
    assert (ledger.spent(), ledger.remaining(), ledger.lifetime_spent()) == (0, 2, 0)
    assert ledger.report(7, lambda cell: cell + 1) == 8
    assert ledger.report(np.int64(7), never) == 8
    assert (ledger.spent(), ledger.remaining(), ledger.lifetime_spent()) == (0.5, 1, 0.5)


def test_at_the_cap_only_remembered_values_are_answered(ledger):
    ledger.report(-1, str)
    ledger.report(10**5000, bool)
    with pytest.raises(BudgetExhausted, match="max_distinct_values=2") as refusal:
        ledger.report(3, never)
    assert isinstance(refusal.value, RuntimeError) and not refusal.value.lifetime
    assert ledger.report(-1, never) == "-1"
    assert (ledger.spent(), ledger.remaining()) == (1, 0)


def test_rotation_restores_the_cap_but_not_the_lifetime(ledger):
    ledger.report(1, str)
    ledger.rotate("monday")
    assert (ledger.report(1, never), ledger.remaining()) == ("1", 1)
    ledger.rotate("tuesday")
    assert (ledger.epoch_id, ledger.spent(), ledger.remaining()) == ("tuesday", 0, 2)
    assert ledger.report(1, float) == 1.0
    assert (ledger.spent(), ledger.lifetime_spent()) == (0.5, 1)


def test_a_used_epoch_cannot_come_back(ledger):
    for epoch in (2, "wednesday"):
        ledger.rotate(epoch)
    ledger.report(1, str)
    for epoch in ("monday", 2, "2"):
        with pytest.raises(ValueError, match="already used epoch"):
            ledger.rotate(epoch)
    assert (ledger.report(1, never), ledger.remaining()) == ("1", 1)


def test_a_restart_refunds_nothing(tmp_path):
    path = tmp_path / "new folder?#" / "ledger"
    with ClientLedger(0.5, 1, "monday", KEY, path) as ledger:
        ledger.report(1, str)
    with ClientLedger(0.5, 1, "monday", KEY, str(path)) as ledger:
        assert (ledger.report(1, never), ledger.remaining()) == ("1", 0)
    with ClientLedger(0.5, 1, "tuesday", KEY, path) as ledger:
        assert (ledger.spent(), ledger.lifetime_spent()) == (0, 0.5)
    with pytest.raises(ValueError, match="current epoch, 'tuesday'"):
        ClientLedger(0.5, 1, "monday", KEY, path)


def test_a_lower_epsilon_or_cap_refunds_nothing(tmp_path):
    with ClientLedger(2, 3, "e", KEY, tmp_path / "ledger") as ledger:
        ledger.report(1, str)
        for name in ("epsilon_per_value", "max_distinct_values", "epoch_id"):
            with pytest.raises(AttributeError):
                setattr(ledger, name, 0)
    with ClientLedger(0.25, 3, "e", KEY, tmp_path / "ledger") as ledger:
        ledger.report(2, str)
    with ClientLedger(0, 1, "e", KEY, tmp_path / "ledger") as ledger:
        assert (ledger.spent(), ledger.lifetime_spent(), ledger.remaining()) == (2.25, 2.25, 0)


def test_the_total_has_no_rounding_drift():
    ledger = ClientLedger(0.1, 10, "e", KEY)
    for cell in range(10):
        ledger.report(cell, str)
    assert ledger.spent() == 1.0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            (name, value)
            for name in ("epsilon_per_value", "max_distinct_values")
            for value in (math.nan, math.inf, -1, "1", True, None)
        ),
        ("max_distinct_values", 1.5),
        ("device_key", b""),
        ("device_key", None),
        ("epoch_id", None),
    ],
)
def test_bad_settings_are_refused_before_a_file_is_made(tmp_path, name, value):
    good = {"epsilon_per_value": 1, "max_distinct_values": 1, "epoch_id": "e", "device_key": KEY}
    with pytest.raises(InputError, match=name.replace("_id", " id")):
        ClientLedger(**good | {name: value}, path=tmp_path / "ledger")
    assert not list(tmp_path.iterdir())


def test_a_bad_report_is_refused_free(ledger):
    for cell in (1.0, "1", None):
        with pytest.raises(TypeError, match="must be an integer"):
            ledger.report(cell, never)
    with pytest.raises(TypeError, match="randomise"):
        ledger.report(1, None)
    with pytest.raises(InputError, match="epsilon_per_value"):
        ledger.report(1, RandomisedResponse(2, epsilon=0.6))
    assert ledger.spent() == 0


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_each_call_of_a_randomiser_that_raises_is_charged(ledger, error):
    def broken(cell):
        raise error

    for spent in (0.5, 1):
        with pytest.raises(error):
            ledger.report(1, broken)
        assert ledger.spent() == spent
    with pytest.raises(BudgetExhausted):
        ledger.report(1, never)


def test_a_failed_report_leaves_the_file_free_for_others(tmp_path):
    with ClientLedger(1, 2, "e", KEY, tmp_path / "ledger") as first:
        with pytest.raises(ZeroDivisionError):
            first.report(0, lambda cell: 1 / cell)
        with ClientLedger(1, 2, "e", KEY, tmp_path / "ledger") as second:
            second.report(0, str)
        assert (first.report(0, never), first.spent()) == ("0", 2)


def test_the_charge_comes_before_the_randomiser(ledger):
    assert ledger.report(1, lambda _: ledger.spent()) == 0.5


def test_an_output_does_not_cross_into_an_epoch_that_did_not_pay(ledger):
    assert ledger.report(1, lambda _: ledger.rotate("tuesday")) is None
    assert (ledger.report(1, str), ledger.lifetime_spent()) == ("1", 1)


@pytest.mark.parametrize(
    "output",
    [
        *(None, True, 0, -(2**80), -0.0, math.nan, math.inf, "é\ud800", b"\0", bytearray(b"a")),
        *((1, [2.0, ()]), {1: {"a"}, (2,): frozenset([False])}, ["int", "0x1"]),
        *(np.int8(3), np.float64(0.1), np.True_, np.array(1), np.eye(2, dtype=np.float32)),
    ],
    ids=ascii,
)
def test_an_output_keeps_its_value_and_type(ledger, output):
    for answer in (ledger.report(1, lambda _: output), ledger.report(1, never)):
        assert (type(answer), repr(answer)) == (type(output), repr(output))


def test_changing_an_answer_does_not_change_the_memory(ledger):
    ledger.report(1, lambda _: [1]).append(2)
    assert ledger.report(1, never) == [1]


@pytest.mark.parametrize("output", [object(), [range(2)], np.array([None])], ids=type)
def test_an_output_that_cannot_be_stored_is_charged(ledger, output):
    with pytest.raises(TypeError, match="cannot remember an output of type"):
        ledger.report(1, lambda _: output)
    assert ledger.spent() == 0.5


def test_the_digest_depends_on_the_table_and_the_key_alone():
    def digest(cells, randomise=str, key=KEY):
        ledger = ClientLedger(1, 9, "e", key)
        for cell in cells:
            ledger.report(cell, randomise)
        return ledger.memo_digest()

    assert len(bytes.fromhex(digest([1, 2]))) == 32
    assert digest([1, 2]) == digest([2, 1, 2])
    others = [digest([]), digest([1]), digest([1, 2], float), digest([1, 2], key=b"other")]
    assert len({digest([1, 2]), *others}) == 5


def test_secrets_stay_out_of_repr_logs_errors_and_the_file(tmp_path, caplog, capsys):
    caplog.set_level(logging.DEBUG)
    with ClientLedger(1, 1, "e", KEY, tmp_path / "ledger") as ledger:
        ledger.report(987654321, lambda _: "the output")
        with pytest.raises(BudgetExhausted) as refusal:
            ledger.report(987654322, never)
        shown = f"{ledger!r} {refusal.value!r} {caplog.text} {capsys.readouterr()}"
        assert not any(secret in shown for secret in ("secret key", "98765432", "the output"))
        stored = (tmp_path / "ledger").read_bytes()
        assert not any(s in stored for s in (KEY, b"987654321", hex(987654321).encode()))
        ledger.rotate("next")
    assert b"the output" in stored
    assert not any(b"the output" in file.read_bytes() for file in tmp_path.iterdir())


def test_a_refusal_survives_a_trip_between_processes():
    assert pickle.loads(pickle.dumps(BudgetExhausted("spent", lifetime=True))).lifetime


def test_a_device_needs_no_heavy_library(tmp_path):
    script = """
import sys, fl_dp
ledger = fl_dp.ClientLedger(1, 1, "e", b"key", "ledger")
ledger.report(1, fl_dp.RandomisedResponse(2, 1))
print(fl_dp.BudgetExhausted.__name__, {"torch", "numpy", "scipy", "flwr"} & set(sys.modules))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed == "BudgetExhausted set()\n"
