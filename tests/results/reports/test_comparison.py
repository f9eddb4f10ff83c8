import pytest

from fl_dp.results.report.comparison import compare
from fl_dp.results.report.reading import read_run
from fl_dp.results.report.tables import main_table
from fl_dp.results.report.tradeoff import tradeoff

NO_GUARANTEE = {"privacy.server.epsilon": None, "privacy.public.epsilon": None}
MORE_NOISE = {"config.dp.noise_multiplier": 9, "privacy.public.epsilon": 0.1}


@pytest.fixture
def compared(stored):
    return lambda *changes: compare([read_run(stored(change)) for change in changes])


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_seeds_give_mean_deviation_count_and_the_worst_epsilon(compared):
    seeds = zip((0.5, 0.7, 0.9), (1.0, 3.001, 2.0), strict=True)
    comparison = compared(*({"accuracy": a, "privacy.public.epsilon": e} for a, e in seeds))
    (header, row), _ = main_table(comparison)
    shown = dict(zip(header, row, strict=True))
    assert (shown["Accuracy"], shown["Seeds"], shown["ε public"]) == ("0.700 ± 0.200", "3", "3.01")


@pytest.mark.parametrize(
    "change",
    [
        {"config.train.lr": 0.1},
        {"config.dp.adaptive.lr": 0.1},
        {"config.model.width": 3},
        {"config.engine": "batched"},
        {"config.seed": 0},
        {"given.model": "Net"},
        {"given.loss": "hinge"},
        {"versions.fl-dp": "9"},
        {"status": "budget_exhausted"},
        {"privacy.public.relation": "replace_one"},
        {"per_class": []},
    ],
    ids=str,
)
def test_runs_that_differ_in_more_than_the_seed_are_not_averaged(compared, change):
    assert [len(group.runs) for group in compared({}, change).groups] == [1, 1]


def test_a_run_with_the_default_noise_is_named_so(compared):
    default = {"config.dp.noise_multiplier": None}
    comparison = compared({}, default, default | {"config.dp.target_adversary": "server"})
    assert list(map(comparison.name, comparison.groups)) == [
        "dp.noise_multiplier=2",
        "default noise",
        "default noise, dp.target_adversary=server",
    ]


def test_a_given_model_replaces_the_configured_one(compared):
    given = {"given.model": "Net"}
    [group] = compared(given, given | {"config.model.name": "cnn"}).groups
    assert "model.name" not in group.settings and group.settings["given.model"] == "Net"


def test_a_name_leaves_out_defaults_that_a_given_object_replaced_elsewhere(compared):
    comparison = compared({"given.train_data": "dict"}, {"config.data.path": "t.csv"})
    assert comparison.line_name(comparison.groups[1]).count("data.") <= 2
    assert "data.path=t.csv" in comparison.line_name(comparison.groups[1])


@pytest.mark.parametrize("status", ["interrupted", "failed"])
def test_a_run_that_did_not_finish_counts_in_no_mean(compared, status):
    comparison = compared({"accuracy": 0.8}, {"accuracy": 0.1, "status": status})
    assert [str(group.score("accuracy")) for group in comparison.groups] == ["0.800"]
    assert [run.status for run in comparison.others] == [status]


def test_a_diverged_seed_leaves_no_mean(compared):
    assert compared({}, {"loss": None}).groups[0].score("loss") is None


def test_the_plot_has_the_scores_at_their_epsilon_and_both_baselines(compared):
    comparison = compared(
        {"accuracy": 0.6, "privacy.public.epsilon": 2.0},
        {"accuracy": 0.3} | MORE_NOISE,
        {"accuracy": 0.9, "config.dp.mechanism": "none", "noise_multiplier": None} | NO_GUARANTEE,
        {"accuracy": 0.8, "config.dp.noise_multiplier": 0, "noise_multiplier": 0} | NO_GUARANTEE,
    )
    figure = tradeoff(comparison)
    public = figure.axes[0]
    assert public.lines[0].get_xydata().tolist() == [[0.1, 0.3], [2.0, 0.6]]
    assert [line.get_ydata()[0] for line in public.lines[-2:]] == [0.9, 0.8]
    assert legend(figure) == ["FedAvg", "No DP: 0.900", "Clipping only: 0.800"]


@pytest.mark.parametrize(
    ("key", "value", "mark"),
    [
        ("delta", 0.001, "δ = 0.001"),
        ("unit", "example", "one example"),
        ("relation", "replace_one", "replace-one"),
    ],
)
def test_other_terms_get_their_own_marked_curve(compared, key, value, mark):
    comparison = compared({}, MORE_NOISE | {f"privacy.public.{key}": value})
    assert [len(groups) for groups in comparison.curves("public", "accuracy").values()] == [1, 1]
    terms = tradeoff(comparison).axes[0].get_legend().get_texts()
    assert [mark in text.get_text() for text in terms] == [False, True]
    rows, footnotes = main_table(comparison)
    assert rows[2][0].endswith("[2]") and mark in footnotes[1]
