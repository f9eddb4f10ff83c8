"""The table of settings against ε and its plot, from copies of one real run."""

import csv
import io

import pytest
from typesetting import typeset

from fl_dp.base.notes import Note
from fl_dp.results.report.comparison import PERSONAL, answer, compare
from fl_dp.results.report.grid import grid_of
from fl_dp.results.report.latex import Cell, latex_table
from fl_dp.results.report.lines import lines_of
from fl_dp.results.report.reading import read_run
from fl_dp.results.report.tables import main_table, summary_csv, summary_latex
from fl_dp.results.report.tradeoff import tradeoff
from fl_dp.results.report.writing import comparison_page

NO_GUARANTEE = {"privacy.server.epsilon": None, "privacy.public.epsilon": None}
NO_DP = {"config.dp.mechanism": "none", "noise_multiplier": None} | NO_GUARANTEE
CLIPPED = {"config.dp.noise_multiplier": 0, "noise_multiplier": 0} | NO_GUARANTEE
SCAFFOLD = {"config.algorithm.name": "scaffold"}


def at(target, accuracy=0.5, spent=None):
    return {
        "config.dp.target_epsilon": target,
        "privacy.public.epsilon": spent or 0.995 * target,
        "privacy.server.epsilon": 100.0 * target,
        "accuracy": accuracy,
    }


def noted(code, **values):
    return {"notes": [Note(code, **values).as_json()]}


@pytest.fixture
def compared(stored):
    return lambda *changes: compare([read_run(stored(change)) for change in changes])


def shown(comparison):
    grid = grid_of(comparison)
    return [grid.header, *([*map(str, row)] for row in grid.rows)], "\n".join(grid.notes)


def legend(owner):
    return [text.get_text() for text in owner.get_texts()]


def test_settings_stand_against_epsilon_with_their_own_baselines(compared):
    runs = [at(8, 0.7), at(1, 0.4), NO_DP | {"accuracy": 0.9}, CLIPPED | {"accuracy": 0.8}]
    lower = [run | SCAFFOLD | {"accuracy": run["accuracy"] - 0.1} for run in reversed(runs)]
    rows, notes = shown(compared(*runs, *lower))
    assert rows == [
        ["Setting", "ε = 1", "ε = 8", "Clipping only", "No DP"],
        ["FedAvg", "0.400", "0.700", "0.800", "0.900"],
        ["SCAFFOLD", "0.300", "0.600", "0.700", "0.800"],
    ]
    assert "anyone who sees the models (δ = 1e-05, one client, zero-out)" in notes
    assert "Against the server, ε is up to 800." in notes


@pytest.mark.parametrize(("spent", "column"), [(3.0, "3"), (3.001, "3.01"), (2.5, "2.5")])
def test_a_cell_stands_under_the_epsilon_of_its_worst_seed_and_not_its_target(
    compared, spent, column
):
    rows, _ = shown(compared(at(3, 0.4, 2.0), at(3, 0.6, spent), NO_DP, NO_DP))
    assert (rows[0][1], rows[1][1]) == (f"ε = {column}", "0.500 ± 0.141")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"privacy.public.delta": 0.001}, "δ = 0.001"),
        ({"privacy.public.unit": "example"}, "one example"),
        ({"privacy.public.relation": "replace_one"}, "replace-one"),
        ({"privacy.public.claimed_by": "MyNoise"}, "as MyNoise claims"),
    ],
)
def test_epsilons_on_other_terms_share_no_row_and_no_curve(compared, change, said):
    comparison = compared(at(1), at(8) | change, NO_DP)
    rows, notes = shown(comparison)
    assert [row[:3] for row in rows[1:]] == [
        ["FedAvg [a,b]", "0.500", "–"],
        ["FedAvg [c,d]", "–", "0.500"],
    ]
    assert [note[:3] for note in notes.splitlines() if said in note] == ["[c]"]
    public = tradeoff(comparison).axes[0]
    assert [said in text for text in legend(public.get_legend())] == [False, True]
    assert said not in public.get_xlabel()


def test_a_trusted_server_is_told_from_one_that_is_not(compared):
    central = {"config.dp.trust": "central", "privacy.server.epsilon": None}
    rows, notes = shown(compared(at(1), at(8), at(1) | central, at(8) | central))
    assert [row[0] for row in rows[1:]] == ["local trust [a]", "central trust [b]"]
    assert "[b] There is no guarantee against the server." in notes


@pytest.mark.parametrize(
    ("change", "mark"),
    [
        ({"config.rounds": 2, "status": "budget_exhausted"}, "stopped by its budget"),
        ({"loss": None}, "diverged"),
        (noted("not_finite"), "diverged"),
        (noted("shared_state", names="LOG"), "guarantee in doubt"),
        (noted("ended_worse", figure="", causes="", ended="1e9", began="2.3"), "diverged"),
    ],
)
def test_a_run_that_went_wrong_shows_as_such_everywhere(compared, change, mark):
    comparison = compared(at(1), at(3) | change, NO_DP)
    rows, notes = shown(comparison)
    assert rows[1][1:3] == ["0.500", "0.500 [a]"] and f"[a] {mark.capitalize()}." in notes
    figure = tradeoff(comparison)
    hollow = [line for line in figure.axes[0].lines if line.get_markerfacecolor() == "white"]
    assert [line.get_xdata()[0] for line in hollow] == [0.995 * 3]
    assert legend(figure.legends[0])[-1] == mark
    assert main_table(comparison)[0][2][0].endswith(mark) and f"({mark})" in answer(comparison)
    remarks = [row["remarks"] for row in csv.DictReader(io.StringIO(summary_csv(comparison)))]
    assert remarks == ["", mark, ""]


def test_a_loss_that_noise_has_raised_is_no_divergence(compared):
    raised = noted("ended_worse", figure="", causes="", ended="9.1", began="2.3")
    assert compared(raised).groups[0].marks == []


def test_a_run_that_was_stopped_stands_under_what_it_spent(compared):
    rows, notes = shown(compared(*({"config.rounds": 9} | run for run in (at(8, spent=4), NO_DP))))
    assert rows[0][1] == "ε = 4" and "[a] Stopped early." in notes


def test_missing_seeds_and_scores_are_marked(compared):
    failed, unscored = at(3) | {"status": "failed"}, at(8) | {"accuracy": None, "loss": None}
    comparison = compared(at(1), at(1), at(3), failed, at(8), unscored, NO_DP | {"accuracy": 0.9})
    rows, notes = shown(comparison)
    assert rows[1][1:] == ["0.500 ± 0.000", "0.500 [a]", "none [b]", "0.900 [c]"]
    assert "[a] 1 of 2 runs did not finish.\n[b] Diverged in 1 of 2 runs.\n[c] 1 seed." in notes
    assert "Left out as failed or not finished: 1 " in summary_latex(comparison)
    crosses = [line for line in tradeoff(comparison).axes[0].lines if line.get_marker() == "x"]
    assert [line.get_xdata()[0] for line in crosses] == [0.995 * 8]


def test_a_score_that_has_blown_up_does_not_flatten_the_plot(compared):
    axes = tradeoff(compared(at(1), at(3, 0.6), at(8, 1e9) | {"loss": None})).axes[0]
    assert axes.get_ylim()[1] < 1


def test_a_repeated_run_gets_a_row_and_hides_no_other(compared):
    rows, _ = shown(compared(at(1, 0.4), at(1, 0.6) | {"config.seed": 0}, NO_DP))
    assert [row[1] for row in rows[1:]] == ["0.400", "0.600"]


@pytest.mark.parametrize(
    "baseline",
    [
        NO_DP | SCAFFOLD,
        NO_DP | {"config.rounds": 1},
        CLIPPED | {"config.dp.clip_scope": "per_layer"},
    ],
)
def test_no_setting_borrows_anothers_baseline(compared, baseline):
    lines, _ = lines_of(compared(at(1), baseline))
    assert [(len(line.groups), len(line.baselines)) for line in lines] == [(1, 0), (0, 1)]
    assert lines[0].name != lines[1].name


def test_settings_share_a_baseline_without_dp_if_they_differ_only_in_dp(compared):
    lines, _ = lines_of(compared(at(1), at(1) | {"config.dp.trust": "central"}, NO_DP))
    assert [list(line.baselines) for line in lines] == [["No DP"]] * 2


@pytest.mark.parametrize(
    ("change", "names", "hidden"),
    [
        ({"config.train.proximal_mu": 0.1}, ["proximal_mu=0", "proximal_mu=0.1"], []),
        ({"config.train.batch_size": 9} | SCAFFOLD, ["FedAvg", "SCAFFOLD"], ["train.batch_size"]),
        ({"config.model.name": "cnn"} | SCAFFOLD, ["FedAvg, linear", "SCAFFOLD, cnn"], []),
        ({"given.algorithm": "Ditto()"}, ["FedAvg", "Ditto()"], []),
        ({"config.name": "Ours"} | SCAFFOLD, ["FedAvg", "Ours"], ["algorithm"]),
    ],
)
def test_names_are_short_and_the_table_says_what_they_leave_out(compared, change, names, hidden):
    comparison = compared(at(1), at(8), at(1) | change, at(8) | change)
    assert legend(tradeoff(comparison).legends[0]) == names
    said = [note for note in grid_of(comparison).notes if "also differ" in note]
    assert said == [f"The settings also differ in {key}." for key in hidden]


def test_a_report_works_out_its_lines_once(compared, tmp_path):
    comparison = compared(at(1), at(8), NO_DP)
    lines_of.cache_clear()
    summary_latex(comparison)
    comparison_page(comparison, b"<svg/>", tmp_path)
    assert lines_of.cache_info()[:2] == (2, 1)
    assert len(lines_of(compared(at(1), at(1) | SCAFFOLD))[0]) == 2


def test_personal_scores_are_compared_and_named(compared, tmp_path):
    own = {"config.personal.epochs": 1, "personal_scores": {"accuracy": 0.88, "loss": 0.3}}
    mixed = compared(at(1), at(8), at(1) | own, at(8) | own)
    rows, notes = shown(mixed)
    assert rows[2] == ["personal.epochs=1 [a]", "0.880", "0.880"] and f"[a] {PERSONAL}" in notes
    assert legend(tradeoff(mixed).legends[0])[1].endswith(", personal")
    assert ["personal models" in row[0] for row in main_table(mixed)[0][1:]] == [0, 0, 1, 1]
    assert summary_csv(mixed).count("personal models") == 2
    alone = compared(at(1) | own, NO_DP | own)
    assert "personal models" in tradeoff(alone).axes[0].get_ylabel().replace("\n", " ")
    assert "personal models' accuracy is 0.880" in answer(alone)
    assert "personal models" in comparison_page(alone, None, tmp_path)
    assert "personal models" in summary_latex(alone)


def test_one_panel_stands_for_two_guarantees_that_are_the_same(compared):
    same = {"privacy.server.epsilon": 0.995, "privacy.server.relation": "zero_out"}
    (axes,) = tradeoff(compared(at(1) | same)).axes
    assert "server alike" in axes.get_title() and not axes.child_axes


def test_the_servers_epsilon_is_a_second_axis_only_if_that_is_true_of_every_point(compared):
    runs = [at(1), at(8), at(1) | SCAFFOLD]
    (axes,) = tradeoff(compared(*runs, at(8) | SCAFFOLD | {"privacy.server.epsilon": 801.0})).axes
    (top,) = axes.child_axes
    assert [(tick.get_position()[0], tick.get_text()) for tick in top.get_xticklabels()] == [
        (1, "100"),
        (8, "801"),
    ]
    assert "replace-one" in top.get_xlabel() and "zero-out" in axes.get_xlabel()
    for other in ({"epsilon": 400.0}, {"epsilon": None}, {"unit": "example"}):
        change = {f"privacy.server.{key}": value for key, value in other.items()}
        public, server = tradeoff(compared(*runs, at(8) | SCAFFOLD | change)).axes
        assert server.get_title() == "Against the server" and not public.child_axes


def test_curves_over_populations_say_which_has_which_epsilon(compared, real_run):
    record = read_run(real_run).record

    def projected(population, epsilon):
        stated = {name: each | {"epsilon": epsilon} for name, each in record["privacy"].items()}
        noise = {"noise_multiplier": 1.0, "laplace_scale": None, "risk": record["risk"]}
        return {
            "config.projection.population": population,
            "projection": {"population": population, "per_round": 9} | noise,
            "projected_privacy": stated,
        }

    sizes = (100, 10_000)
    runs = [*(projected(n, 1.0) for n in sizes), *(projected(n, 8.0) | SCAFFOLD for n in sizes)]
    rows, notes = shown(comparison := compared(*runs))
    assert rows[0][1:] == ["100 clients", "10,000 clients"] and rows[2][0] == "SCAFFOLD [c,d]"
    assert "[c] ε is 8 against" in notes and "projected" in notes
    assert legend(tradeoff(comparison).axes[0].get_legend()) == ["ε of 1", "ε of 8"]


def test_runs_that_share_no_epsilon_get_a_row_each(compared):
    comparison = compared(*(at(n) | {"config.train.batch_size": n} for n in (1, 2, 3)))
    assert grid_of(comparison) is None and "{Seeds}" in summary_latex(comparison)


def test_baselines_alone_have_a_plot_and_a_table(compared):
    comparison = compared(NO_DP, CLIPPED, NO_DP | SCAFFOLD, CLIPPED | SCAFFOLD)
    assert [row[0] for row in shown(comparison)[0][1:]] == ["FedAvg", "SCAFFOLD"]
    assert [axes.get_title() for axes in tradeoff(comparison).axes] == ["Baselines"]


@pytest.mark.slow
def test_a_whole_default_study_fits_the_width_of_a_page(compared, tmp_path):
    runs = [*(at(epsilon) for epsilon in (1, 2, 4, 8, 16)), NO_DP, CLIPPED] * 2
    page = typeset(summary_latex(compared(*runs, *(run | SCAFFOLD for run in runs))), tmp_path)
    assert page.count("±0.000") == 14 and "SCAFFOLD" in page


@pytest.mark.slow
def test_any_text_compiles_and_stays_text(tmp_path):
    names = [r"\input{x} %&#", "[1] *a--b", "λ=µ é 猫 ą \x1b^^5c", r"\fldpchar }"]
    rows = [[Cell(name, letters="a"), Cell("-0.500", "0.100")] for name in names]
    everything = " ".join(map(chr, [*range(0x500), *range(0x2000, 0x2070), 0x1F600, 0xDC80]))
    page = typeset(latex_table(["[h]", "$"], rows, [everything], ""), tmp_path)
    for text in (r"\input{x}%&#", "[1]*a--b", "[U+732B][U+0105][U+001B]", "−0.500±0.100"):
        assert text in page
