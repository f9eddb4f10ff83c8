import csv
import re
from collections import defaultdict
from statistics import mean, stdev

import pytest
from command_line import TINY, result_in
from typesetting import typeset

from fl_dp.cli.study import sweep_arguments
from fl_dp.results.report.comparison import compare
from fl_dp.results.report.lines import lines_of
from fl_dp.results.report.reading import find_runs, read_run
from fl_dp.results.report.tradeoff import tradeoff


def studied(fl_dp, tmp_path, overrides, targets=(1, 2, 4, 8, 16)):
    study = fl_dp(f"study {TINY} hydra.sweep.dir=study {overrides}")
    assert study.code == 0, study.err
    with (tmp_path / "study/summary.csv").open(newline="") as file:
        none, clipped, *ladder = rows = list(csv.DictReader(file))
    assert none["setting"].startswith("No DP") and clipped["setting"].startswith("Clipping only")
    for row, target in zip(ladder, targets, strict=True):
        assert 0.99 * target < float(row["epsilon_public"]) <= target
    return rows


@pytest.mark.slow
def test_a_study_has_both_baselines_and_a_ladder(fl_dp, tmp_path):
    rows = studied(fl_dp, tmp_path, "seed=3")
    assert {row["seeds"] for row in rows} == {"3"}
    assert result_in(tmp_path / "study/0")["config"]["engine"] == "parallel"
    assert (tmp_path / "study/tradeoff.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "study/tradeoff.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "dp=update_laplace",
        "dp=dp_sgd",
        "dp.trust=central dp.bands=2",
        "dp.trust=central dp.correlation=blt",
        "dp.trust=central clients.count=400 clients.sampling=cyclic dp.adaptive.enabled=true",
    ],
)
def test_a_study_of_another_mechanism_or_trust(fl_dp, tmp_path, monkeypatch, overrides):
    monkeypatch.setattr("fl_dp.cli.study.PUBLIC_EPSILONS", (1,))
    studied(fl_dp, tmp_path, f"seed=0 {overrides}", targets=(1,))


@pytest.mark.slow
def test_three_seeds_and_the_users_own_engine():
    arguments = sweep_arguments([*TINY.split(), "engine=inprocess"])
    assert [text for text in arguments if text.startswith(("seed", "engine"))] == [
        "engine=inprocess",
        "seed=0,1,2",
    ]


@pytest.mark.slow_except("dp.noise_multiplier=1-*")
@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("dp.noise_multiplier=1", "dp.noise_multiplier clashes"),
        ("dp.noise_multiplier=1,2", "dp.noise_multiplier clashes"),
        ("dp.target_epsilon=1,0", "dp.target_epsilon=0"),
        ("dp.target_epsilon=1,1", "each of its values once"),
        ("dp.target_adversary=server,public", "takes one"),
        ("train.lr=interval(0,1)", "does not list its values"),
        ("train.lr=range(1,6) server.lr=range(1,6)", "25 settings"),
        ("dp=dp_sgd,none", "dp=none clashes"),
        ("dp={laplace_scale:1}", "dp.laplace_scale clashes"),
        ("dp=none", "dp=none clashes"),
        ("budget.max_epsilon=5", "budget.max_epsilon clashes"),
        ("resume=run", "resume clashes"),
        ("algorithm=fedavg,scafold", "algorithm=scafold"),
        ("algorithm=fedavg,median dp.trust=central", "trust"),
        ("dp=post_training_gaussian dp.trust=central", "dp.trust"),
        ("clients.count=100000", "clients.count"),
    ],
)
def test_a_study_refuses_before_it_starts(fl_dp, tmp_path, overrides, named):
    study = fl_dp(f"study {overrides}")
    [message] = study.err.splitlines()
    assert study.code == 2 and named in message
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_study_is_brief_and_ends_with_its_answer(fl_dp, tmp_path):
    study = fl_dp(f"study {TINY} hydra.sweep.dir=study dp.trust=central name=Ours seed=0,1")
    lines = (study.out + study.err).splitlines()
    assert len(lines) <= 40
    assert [line for line in lines if "14/14" in line] == lines[:1]
    with (tmp_path / "study/summary.csv").open(newline="") as file:
        rows = {row["setting"]: float(row["accuracy_mean"]) for row in csv.DictReader(file)}
    private = rows["Ours, dp.target_epsilon=4"]
    *_, answer = study.out.splitlines()
    assert answer.startswith(f"At a public ε of 4 (δ = 1e-05), accuracy is {private:.3f} ± ")
    for baseline, words in (("No DP", "no DP"), ("Clipping only", "clipping alone")):
        gap = rows[f"Ours, {baseline}"] - private
        assert re.search(rf"{gap:.3f} ± [\d.]+ below {words}", answer)
    assert answer in (tmp_path / "study/report.html").read_text()
    figure = tradeoff(compare([*map(read_run, find_runs([tmp_path / "study"]))]))
    assert [axes.get_title() for axes in figure.axes] == ["Against anyone who sees the models"]
    assert figure.legends[0].get_texts()[0].get_text() == "Ours"


@pytest.mark.slow
def test_a_study_over_populations_keeps_one_epsilon(fl_dp, tmp_path):
    settings = "dp.trust=central dp.target_epsilon=2 projection.population=800,80,80000000 seed=0"
    study = fl_dp(f"study {TINY} hydra.sweep.dir=study {settings}")
    assert study.code == 0, study.err
    assert "At a projected public ε of 2 (δ = 1e-08) with 80,000,000 clients," in study.out
    with (tmp_path / "study/summary.csv").open(newline="") as file:
        none, clipped, *rows = csv.DictReader(file)
    assert (none["setting"], clipped["setting"]) == ("No DP", "Clipping only")
    for row in rows:
        assert 1.98 < float(row["projected_epsilon_public"]) <= 2 < float(row["epsilon_public"])
    (axes,) = tradeoff(compare([*map(read_run, find_runs([tmp_path / "study"]))])).axes
    assert list(axes.containers[0].lines[0].get_xdata()) == [80, 800, 80_000_000]
    assert axes.get_title().startswith("At a public ε of 2 ")


@pytest.mark.slow
def test_an_answer_gives_each_population_its_own_epsilon(fl_dp):
    settings = f"{TINY} dp.trust=central projection.per_round=8"
    fl_dp(f"-m {settings} dp.noise_multiplier=0,1 projection.population=16 hydra.sweep.dir=small")
    fl_dp(f"{settings} dp.noise_multiplier=1 projection.population=8000 hydra.run.dir=large")
    *_, answer = fl_dp("report small large").out.splitlines()
    assert re.search(r"with 8,000 clients, .* It is [\d.]+ at ε = [\d.]+ with 16 clients", answer)


@pytest.mark.slow
def test_one_command_compares_two_algorithms_in_a_plot_and_a_table(fl_dp, tmp_path):
    compared = "algorithm=fedavg,scaffold dp.target_epsilon=1,3,8 dp.trust=distributed seed=0,1"
    study = fl_dp(f"study {TINY} clients.count=100 hydra.sweep.dir=study {compared}")
    assert study.code == 0, study.err
    accuracies = defaultdict(list)
    for result in map(result_in, find_runs([tmp_path / "study"])):
        spent, name = result["privacy"]["public"]["epsilon"], result["config"]["algorithm"]["name"]
        column = (
            round(spent) if spent else {0: "clipped", None: "plain"}[result["noise_multiplier"]]
        )
        accuracies[name, column].append(result["accuracy"])
    expected = {
        name: [
            f"{mean(each):.3f}±{stdev(each):.3f}"
            for each in (accuracies[name.lower(), c] for c in (1, 3, 8, "clipped", "plain"))
        ]
        for name in ("FedAvg", "SCAFFOLD")
    }
    rows = ["Settingε=1ε=3ε=8ClippingonlyNoDP", *(n + "".join(c) for n, c in expected.items())]
    assert set(rows) < set(study.out.replace(" ", "").splitlines())

    figure = tradeoff(compare([*map(read_run, find_runs([tmp_path / "study"]))]))
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [*expected]
    both, baselines = figure.axes
    assert both.get_title() == "Against the public and the server alike"
    assert list(both.get_xticks()) == [1, 3, 8]
    for cells, *drawn in zip(expected.values(), both.containers, baselines.containers, strict=True):
        heights = [f"{y:.3f}" for points in drawn for y in points.lines[0].get_ydata()]
        assert heights == [cell.partition("±")[0] for cell in cells]

    page = typeset((tmp_path / "study/summary.tex").read_text(), tmp_path)
    assert "".join(rows[1:]) in page


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
@pytest.mark.parametrize(
    ("compared", "names"),
    [
        ("dp=update_laplace,update_gaussian", ["update_laplace", "update_gaussian"]),
        ("dp.trust=central dp.bands=2,1", ["dp.bands=2", "dp.bands=1"]),
        (
            "algorithm=fedavg,trimmed_mean algorithm.trim=0.2 clients.per_round=8",
            ["FedAvg", "Trimmed mean"],
        ),
        ("name='a b',c", ["a b", "c"]),
    ],
)
def test_each_setting_has_the_baselines_that_ran_with_it(fl_dp, tmp_path, compared, names):
    study = fl_dp(f"study {TINY} hydra.sweep.dir=s {compared} dp.target_epsilon=8 seed=0")
    assert study.code == 0 and "has no effect" not in study.err, study.err
    lines, _ = lines_of(compare([*map(read_run, find_runs([tmp_path / "s"]))]))
    assert [line.name for line in lines] == names
    jobs = [
        sorted(group.runs[0].folder.name for group in (*line.groups, *line.baselines.values()))
        for line in lines
    ]
    assert jobs == [["0", "1", "2"], ["3", "4", "5"]]


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_a_study_against_the_server_has_its_columns_and_shows_what_diverged(fl_dp):
    settings = "dp.target_adversary=server dp.target_epsilon=50 train.lr=0.1,1e30 seed=0"
    study = fl_dp(f"study {TINY} {settings}")
    assert re.search(r"Setting +ε = 50 +Clipping only +No DP", study.out)
    assert "ε is against the server (δ = 1e-05, one client, replace-one)." in study.out
    assert re.search(r"train.lr=0.1( +[\d.]+){3} *\n +train.lr=1e\+30 .* \[a\] *\n", study.out)
    assert "[a] Diverged." in study.out
