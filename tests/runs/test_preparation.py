import torch

SMALL = "rounds=1 model=linear clients.count=4"


def test_what_looks_odd_in_the_data_is_shown_plainly_and_stored(run, tmp_path, capsys):
    rows = [f"{i % 7},{'rare' if i == 0 else 'ab'[i % 2]}" for i in range(40)]
    (tmp_path / "t.csv").write_text("\n".join(["x,y", *rows]))
    result = run(f"{SMALL} data=file data.path={tmp_path / 't.csv'} data.label=y")
    (warning,) = [text for text in result.warnings if "rare" in text]
    assert f"Warning: {warning}" in capsys.readouterr().err.splitlines()


def test_a_built_in_model_takes_integer_inputs_as_numbers(run):
    pairs = [(torch.tensor([i % 2, i % 5]), i % 2) for i in range(40)]
    whole = run(SMALL, train_data=pairs)
    floats = run(SMALL, train_data=[(x.float(), y) for x, y in pairs])
    torch.testing.assert_close(whole.state_dict, floats.state_dict, rtol=0, atol=0)
