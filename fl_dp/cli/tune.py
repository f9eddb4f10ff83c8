"""`fl-dp tune`: good settings, and on public data what finding them would cost in privacy."""

import json
import shlex
import sys
from contextlib import redirect_stdout
from typing import Any

from rich.console import Console

from fl_dp.base.config.compose import load_config, override_list
from fl_dp.base.config.requested import Asked
from fl_dp.base.errors import InputError, warn
from fl_dp.base.imports import quick_imports
from fl_dp.cli.options import config_parser
from fl_dp.federation.unused_keys import check_settled
from fl_dp.results.scores import score_label, score_text
from fl_dp.results.wording import headline, projection_lines

_DIRECTIONS = {"maximize": 1, "minimize": -1}
_MOST_TRIALS = 10_000
_FLATTERING = "The best of many scores is a little too good."
_ON_PUBLIC_DATA = (
    "The search has an ε only because its validation examples are public. On yours it has none.",
    "The search's ε needs the number of trials to stay secret. How long it took gives that away.",
    "Training with these settings is one more run, whose ε comes on top of the search's.",
)
_ON_PRIVATE_DATA = (
    "Keep the score as private as the data. A run with these settings states an ε for its own "
    "training, and not for their choice. To avoid that, tune on public data that is like yours."
)
_UNNOISED = "the trials are scored on private data, without noise"


def main(arguments: list[str]) -> int:
    parser = config_parser("tune", "A random search for the clipping norm and the rates.")
    parser.add_argument("--trials", type=float, default=30, help="their mean number; default: 30")
    parser.add_argument("--direction", choices=_DIRECTIONS, help="for a score of your own")
    options = parser.parse_intermixed_args(arguments)
    if not 2 <= options.trials <= _MOST_TRIALS:
        raise InputError(f"--trials={options.trials:g} is not between 2 and {_MOST_TRIALS:,}.")
    # The last value of a key counts, so the user's own engine wins.
    config = load_config(["engine=auto", *options.overrides], options.config_dir)
    asked = Asked(override_list(options.overrides), "tune")
    check_settled(config, asked)

    with quick_imports(for_good=True):
        from fl_dp.experiments.tuning import best_trial, prepare_search, validates_on_public_data
        from fl_dp.privacy.accounting import SHAPE, Search
        from fl_dp.results.advice import caveats_for, caveats_on_start, noise_advice, warnings_for
        from fl_dp.results.record import projection_record

    search = Search(options.trials)
    # A user's model may print. No bar shows how far it is, which would give the number away.
    with redirect_stdout(sys.stderr):
        setup = prepare_search(config, asked)
        plan = setup.recipe.plan
        advice = noise_advice(setup.recipe.config, plan)
        for warning in (*setup.warnings, *warnings_for(plan), *advice):
            warn(warning)
        with Console(stderr=True).status(f"Trying about {options.trials:g} settings"):
            best = best_trial(setup, search, _DIRECTIONS.get(options.direction))
    figures: dict[str, Any] = {
        "overrides": [f"{key}={value:g}" for key, value in best.settings.items()],
        "objective": best.objective,
        "score": best.score,
        "evaluated_on": setup.data.held_out_name,
        "trials": {"mean": search.mean, "shape": SHAPE},
    }
    if validates_on_public_data(setup):
        caveats = caveats_for(plan, masked=config.engine == "flower", diagnosed=False)
        caveats += [*caveats_on_start(config, plan), *setup.data.caveats]
        caveats = [note for note in caveats if note.code != "diagnostics"]
        figures |= {
            "privacy": plan.planned().as_json(),
            "search_privacy": search.privacy(plan.planned()),
            **projection_record(plan, plan.rounds),
            "caveats": [_FLATTERING, *_ON_PUBLIC_DATA, *caveats],
        }
    else:
        # Nor one trial's, which would seem to cover the score beside it.
        nothing = {
            adversary: stated | {"epsilon": None, "reason": _UNNOISED}
            for adversary, stated in plan.planned().as_json().items()
        }
        figures |= {
            "privacy": nothing,
            "search_privacy": nothing,
            "caveats": [_FLATTERING, _ON_PRIVATE_DATA],
        }
    if options.json:
        print(json.dumps(figures, allow_nan=False))
        return 0
    searched = [f"--config-dir={options.config_dir}"] if options.config_dir else []
    searches = (*best.settings, "objective")
    shared = [text for text in options.overrides if text.partition("=")[0] not in searches]
    print(_text(figures, [*searched, *shared]))
    return 0


def _text(figures: dict[str, Any], shared: list[str]) -> str:
    lines = [
        f"The best trial has {score_label(figures['objective'])} {score_text(figures['score'])} on "
        "the validation set:",
        f"  {shlex.join(['fl-dp', *shared, *figures['overrides']])}",
    ]
    for title, key in (("One trial", "privacy"), ("The whole search", "search_privacy")):
        lines.append(f"{title}:")
        for adversary, stated in figures[key].items():
            why = f", because {stated['reason']}" if stated["epsilon"] is None else ""
            lines.append(f"  {headline(adversary, stated)}{why}")
    lines += projection_lines(figures)
    return "\n".join([*lines, *(f"Note: {caveat}" for caveat in figures["caveats"])])
