"""Each page's blocks, run in order in an empty folder. `manual.NOT_RUN` has the exceptions."""

import json
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import docs.inputs as inputs
import pandas as pd
import pytest
import yaml
from command_line import PATIENCE
from docs.manual import PAGES, ROOT, Reader, blocks_of
from experiments.studies.cohorts import cohort
from flower.consortium.hosts import has_namespaces, machines
from flower.consortium.relay import ledger_in

import fl_dp
from fl_dp.federation.engines.ray.guard import free_port

pytestmark = [pytest.mark.slow, pytest.mark.by_rules]

# A command that trains starts with an override or with one of these words.
TRAINS = r"^(\S+=|-m |study|tune )"
BRIEFLY = [(TRAINS, "rounds=1 report=false")]
# The default digits have 1,000 clients.
FEW_CLIENTS = [(TRAINS, "clients.count=20")]
TESTED_PAGES = set()


def following(page):
    """Marks the test that follows a page."""
    TESTED_PAGES.add(page)
    return pytest.mark.parametrize("page", [page])


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    # A command changes these two.
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield Reader(monkeypatch)
    for name in ("my_model", "clinic", "own_noise"):
        sys.modules.pop(name, None)


def read(path):
    return json.loads(Path(path).read_text())


def results(folder="outputs"):
    return [read(path) for path in sorted(Path(folder).rglob("result.json"))]


def statuses(folder="outputs"):
    return [result["status"] for result in results(folder)]


def test_every_page_is_followed():
    assert set(PAGES) - {"architecture.md"} == TESTED_PAGES


@pytest.mark.parametrize(
    ("language", "block", "error"),
    [
        ("sh", "fl-dp epsilon dp.nois=1\nfl-dp --help", "exits 2"),
        ("python", "def test_it():\n    assert False, 'it ran'", "it ran"),
    ],
    ids=["sh", "python"],
)
def test_a_broken_example_fails(reader, monkeypatch, language, block, error):
    Path("broken.md").write_text(f"```{language}\n{block}\n```\n")
    monkeypatch.setitem(PAGES, "broken.md", Path("broken.md"))
    with pytest.raises(AssertionError, match=error):
        reader.follow("broken.md")


@following("README.md")
def test_the_readme_tests_a_client_and_sweeps_the_noise(reader, page):
    reader.follow(page, BRIEFLY + FEW_CLIENTS)
    assert reader.tests_passed == ["test_client_adds_its_noise"]
    assert reader.script.strategy.privacy["server"]["epsilon"] == 0
    assert statuses() == ["finished"] * 9 and list(Path("outputs").glob("*/*/tradeoff.png"))


@following("tutorial.md")
@pytest.mark.usefixtures("fixed_noise")
def test_the_tutorial_takes_data_and_a_model_to_a_report(reader, page):
    reader.follow(page)
    for name in ("hospitals", "private"):
        result = read(f"outputs/{name}/result.json")
        assert result["balanced_accuracy"] > 0.85 and result["auc"] > 0.9
        assert 2.9 < result["privacy"]["server"]["epsilon"] <= 3
    assert Path("outputs/hospitals/report.html").exists()
    assert "malignant" in Path("outputs/private/report.html").read_text()
    assert Path("outputs/sweep/report.html").exists()
    assert len(pd.read_csv("outputs/sweep/summary.csv")) >= 3


@following("client.md")
def test_the_client_and_the_strategy_train_under_flowers_server(reader, page, monkeypatch):
    reader.follow(page)
    assert reader.tests_passed == ["test_client_clips_its_update"]
    inputs.Nodes(reader.script.client_app, 4, monkeypatch).serve(reader.script.server_app)
    two_releases = fl_dp.PrivacyLoss(mu_squared=2 * (2 / 0.5) ** 2)
    spent = reader.script.strategy.privacy["server"]["epsilon"]
    assert spent == pytest.approx(two_releases.epsilon(1e-5))


@following("consortium.md")
def test_the_consortium_goes_from_files_like_the_published_ones_to_an_export(reader, page):
    inputs.hospitals()
    inputs.heart()
    reader.follow(page, [(r"^\S+=.*hospitals", "rounds=1 report=false compare_sites=false")])
    predictions = pd.read_csv("predictions.csv").prediction
    assert len(predictions) == 2 and predictions.isin(["absent", "present"]).all()
    statement = yaml.safe_load(Path("heart-model/statement.yaml").read_text())
    assert statement["sites"] == dict.fromkeys(inputs.HEART_SITES, 1) and not statement["cautions"]


@following("people.md")
def test_a_table_and_a_mapping_name_people(reader, page):
    inputs.visits()
    reader.follow(page, BRIEFLY)
    assert [result["privacy"]["public"]["unit"] for result in results()] == ["person"] * 2


@following("statistics.md")
def test_a_description_and_a_fit_have_one_statement(reader, page):
    cohort().drop(columns=["seen", "cost"]).to_csv("trial.csv", index=False)
    reader.follow(page)
    statement = yaml.safe_load(Path("study_statement.yaml").read_text())
    assert 2.5 < statement["privacy"]["server"]["epsilon"] < 2.7
    assert reader.script.found.columns["age"]["mean"] == pytest.approx(55, abs=2)
    curves = pd.read_csv("survival.csv")
    assert (curves.survival_365 > curves.survival_1825).all()


@following("whole_study.md")
def test_four_real_nodes_describe_fit_and_score_within_their_cap(tmp_path, page):
    with machines(tmp_path, [], sysconfig.get_path("scripts")) as (host,):
        inputs.flchain(host.folder)
        script = ""
        for block in blocks_of(page):
            script += f"cat > {block.file} <<END\n{block.text}END\n" if block.file else block.text
        port = "8443" if has_namespaces() else str(free_port())
        (host.folder / "page.sh").write_text(script.replace("8443", port))
        assert host.start("bash -eu page.sh").wait(4 * PATIENCE) == 0, host.output()
    statement = yaml.safe_load((host.folder / "study_statement.yaml").read_text())
    assert "cannot pay for all" in host.output() and host.output().endswith("declined\n")
    for site in ("north", "east", "south", "west"):
        spent = ledger_in(host.folder / site)["epsilon"]
        assert spent <= statement["privacy"]["server"]["epsilon"] == 1.9 < spent + 0.01
    exported = yaml.safe_load((host.folder / "model" / "statement.yaml").read_text())
    assert exported["coefficients"]["age"]["ratio"] == pytest.approx(1.03, abs=0.02)
    # A node's noise is secret, and on so few rows its deviation is about 0.05.
    assert exported["private_scores"]["concordance"] == pytest.approx(0.65, abs=0.25)


@following("extending.md")
def test_a_users_own_objects_train(reader, page):
    reader.follow(page, BRIEFLY + FEW_CLIENTS)
    assert statuses() == ["finished"] * 9


@following("preparation.md")
def test_the_plan_for_a_table_without_a_schema_meets_its_target(reader, page, capsys):
    inputs.hospitals()
    reader.follow(page)
    assert "server: ε = 8 " in capsys.readouterr().out


@following("your_app.md")
def test_a_flower_app_meets_its_target(reader, page, monkeypatch):
    reader.follow(page)
    inputs.Nodes(reader.script.app, 10, monkeypatch).serve(reader.script.server_app)
    (result,) = results()
    assert result["status"] == "finished" and 7.9 < result["privacy"]["server"]["epsilon"] <= 8


@following("pretrained.md")
def test_the_presets_for_text_train_and_peft_loads_the_adapter(reader, page):
    pytest.importorskip("peft", reason="the extra hf is not installed")
    inputs.texts_and_models()
    reader.follow(page, BRIEFLY)
    assert statuses() == ["finished"] * 5
    assert reader.script.model.peft_config["default"].r == 4


@following("coming_from.md")
def test_the_translations_protect_an_example_and_a_client(reader, page):
    reader.follow(page, BRIEFLY)
    assert [result["privacy"]["public"]["unit"] for result in results()] == ["example", "client"]


@following("privacy.md")
def test_the_default_guarantees_are_those_on_the_page(reader, page, capsys):
    reader.follow(page)
    shown = capsys.readouterr().out
    assert all(f"ε = {epsilon} " in shown for epsilon in ("1,612", "8", "3"))


@following("audit.md")
def test_the_audits_refute_nothing(reader, page):
    shutil.copy(ROOT / "examples" / "own_noise.py", ".")
    # Seeded, since an audit refutes a sound mechanism up to one time in twenty.
    reader.follow(page, [("^audit", "dp.secure_rng=false report=false --canaries 1000")])
    assert [read(path)["refuted"] for path in Path("outputs").rglob("audit.json")] == [False] * 2


@following("planning.md")
def test_plans_projections_and_searches(reader, page):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    fewer = [("^tune", "--trials 2"), ("optuna", "hydra.sweeper.n_trials=2")]
    reader.follow(page, BRIEFLY + FEW_CLIENTS + fewer)
    assert statuses() == ["finished"] * 4
    assert results()[0]["projected_privacy"]["public"]["epsilon"] == pytest.approx(1, rel=0.01)


@following("data.md")
@pytest.mark.usefixtures("fixed_noise")
def test_each_kind_of_data_trains(reader, page):
    inputs.files_of_each_kind()
    reader.follow(page, [*BRIEFLY, ("^features", "clients.per_round=5")])
    assert statuses() == ["finished"] * 6


@following("tables.md")
def test_a_draft_is_marked_and_the_schema_takes_nothing_from_the_data(reader, page):
    inputs.hospitals()
    reader.follow(page, [*BRIEFLY, (TRAINS, "compare_sites=false")])
    assert yaml.safe_load(Path("draft.yaml").read_text())["draft"]
    (preparation,) = Path("outputs").rglob("preparation.json")
    assert read(preparation)["from_data"] is False


@following("runs.md")
def test_a_run_resumes_and_has_the_keys_and_columns_on_the_page(reader, page):
    reader.follow(page, [("^rounds", "report=false clients.count=20")])
    (result,) = results()
    assert result["rounds_completed"] == 3
    names = [*result, *pd.read_csv("outputs/my-run/metrics.csv")]
    assert not [name for name in names if f"`{name}" not in PAGES[page].read_text()]


@following("studies.md")
def test_a_study_and_two_sweeps_end_in_a_report(reader, page):
    reader.follow(page, [*BRIEFLY, *FEW_CLIENTS, ("^study", "seed=0")])
    assert statuses() == ["finished"] * (7 + 10 + 4 + 2)
    assert "{SCAFFOLD} &" in Path("outputs/algorithms/summary.tex").read_text()
    assert "Median" in set(pd.read_csv("paper/summary.csv").setting)


@following("handover.md")
def test_an_export_predicts_as_its_run_does(reader, page):
    pytest.importorskip("onnxscript", reason="the extra onnx is not installed")
    inputs.heart()
    inputs.heart_table().drop(columns="num")[:3].to_csv("new.csv", index=False)
    fl_dp.run(
        "+experiment=silos data=file data.path=heart data.header=false data.schema=heart.yaml "
        "dp.target_epsilon=1 rounds=1 compare_sites=false report=false hydra.run.dir=outputs/my-run"
    )
    reader.follow(page)
    exported = fl_dp.predict("my-model", "new.csv").probability_present
    assert [*exported] == pytest.approx([*pd.read_csv("predictions.csv").probability_present])
    assert reader.script.probabilities[:, 1] == pytest.approx([*exported], abs=1e-5)
    assert Path("outputs/my-run/statement.html").exists()


@following("results.md")
def test_the_preset_meets_its_target(reader, page):
    # The digits stand in for Fashion-MNIST, which would be downloaded.
    reader.follow(
        page, [*BRIEFLY, (TRAINS, "data=mnist_5k clients.count=100 clients.per_round=20")]
    )
    (result,) = results()
    assert 2.9 < result["privacy"]["public"]["epsilon"] <= 3


@following("performance.md")
def test_auto_takes_the_fast_engine(reader, page):
    reader.follow(page, BRIEFLY)
    assert [result["config"]["engine"] for result in results()] == ["parallel"]


@following("flower.md")
def test_a_run_on_flower_finishes(reader, page):
    reader.follow(page, [*BRIEFLY, (TRAINS, "model=linear")])
    assert statuses() == ["finished"]


@following("secure_sum.md")
def test_shared_noise_has_one_epsilon_and_only_flower_masks(reader, page):
    reader.follow(page, [*BRIEFLY, (TRAINS, "model=linear")])
    assert statuses() == ["finished"] * 3
    for result in results():
        assert result["privacy"]["server"] == result["privacy"]["public"]
        simulated = "simulated_masks" in [note["code"] for note in result["notes"]]
        assert simulated == (result["config"]["engine"] != "flower")


@following("deployment.md")
def test_a_nodes_policies_and_keys_are_made_and_checked(reader, page):
    for program in ("openssl", "ssh-keygen"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    pytest.importorskip("peft", reason="the extra hf is not installed")
    inputs.texts_and_models()
    inputs.heart_table().to_csv("patients.csv", index=False)
    inputs.patients().to_csv("visits.csv", index=False)
    Path("clinic.py").write_text(
        "from torch import nn\n\n"
        "def Net(width):\n"
        "    return nn.Sequential(nn.Linear(18, width), nn.Tanh(), nn.Linear(width, 2))\n"
    )
    reader.follow(page)
    made = ("node.key.pub", "superlink.pem", "flower/config.toml")
    assert all(Path(name).exists() for name in made)


@following("sites.md")
def test_systemd_takes_the_unit(reader, page):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    reader.follow(page)
    unit, scripts = Path("fl-dp-node.service").absolute(), sysconfig.get_path("scripts")
    unit.write_text(unit.read_text().replace("/opt/fl-dp/bin", scripts))
    checked = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert checked.returncode == 0 and unit.name not in checked.stderr, checked.stderr


@following("security.md")
def test_an_officer_sees_the_policy_and_the_ledger(reader, page, capsys):
    inputs.heart_table().to_csv("processed.cleveland.data", header=False, index=False)
    shutil.copy(ROOT / "tests" / "fixtures" / "consortium_v1" / "invitation.toml", ".")
    reader.follow("sites.md")
    reader.follow(page)
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("submitters", "public_key", "nothing was released"))


@following("budgets.md")
def test_a_run_and_a_device_stop_at_their_caps(reader, page):
    reader.follow(page, [*FEW_CLIENTS, (TRAINS, "report=false")])
    (result,) = results()
    assert result["status"] == "budget_exhausted" and result["privacy"]["server"]["epsilon"] <= 12
    with fl_dp.ClientLedger(
        2.0, 3, "week-2", reader.script.device_key, path="device.ledger"
    ) as own:
        assert (own.spent(), own.lifetime_spent()) == (0, 6)


@following("service.md")
def test_the_service_writes_a_private_file_and_charges_for_it(reader, page):
    reader.follow(page)
    assert Path(reader.script.path).name == "lm_1_update_gaussian.pth"
    assert Path(reader.script.path).exists() and Path("task/ledgers/0xA1.ledger").exists()


@following("config.md")
def test_overrides_and_a_preset_of_ones_own_apply(reader, page, capsys):
    reader.follow(page, BRIEFLY + FEW_CLIENTS)
    assert [result["config"]["model"]["name"] for result in results()] == ["linear"]
    assert "ε = 1 " in capsys.readouterr().out


@following("interface.md")
def test_the_help_lists_the_commands(reader, page, capsys):
    reader.follow(page)
    assert "fl-dp epsilon" in capsys.readouterr().out


@pytest.mark.usefixtures("reader")
def test_dittos_models_beat_the_global_one_which_stays_fedavgs():
    example = runpy.run_path(str(ROOT / "examples" / "ditto.py"))
    settings = f"{example['SETTINGS']} rounds=8 dp.secure_rng=false"
    ditto, plain = fl_dp.run(settings, algorithm=example["Ditto"]()), fl_dp.run(settings)
    assert ditto.personal_scores["accuracy"] > ditto.scores["accuracy"] + 0.05
    assert ditto.privacy == plain.privacy
    assert ditto.scores["loss"] == pytest.approx(plain.scores["loss"], rel=1e-4)


@pytest.mark.usefixtures("reader")
def test_the_clients_are_the_partitions_of_flwr_datasets(monkeypatch):
    pytest.importorskip("flwr_datasets", reason="flwr-datasets is not installed")
    monkeypatch.setattr(sys, "argv", ["example", "rounds=5", "dp.secure_rng=false"])
    example = runpy.run_path(str(ROOT / "examples" / "flwr_partitions.py"), run_name="__main__")
    result = example["result"]
    assert len(result.per_client) == 5
    for number, (name, own) in enumerate(result.per_client.items()):
        labels = [int(label) for part in ("train", "test") for _, label in example[part][name]]
        assert sorted(labels) == sorted(example["partitioner"].load_partition(number)["label"])
        assert own["examples"] + own["training_examples"] == len(labels)
    assert result.scores["accuracy"] > 0.6 and 7.9 < result.privacy["server"]["epsilon"] <= 8
