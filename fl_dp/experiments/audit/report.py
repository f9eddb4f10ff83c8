"""An audit's outcome: its record, its summary, and a page with the attack's ROC curve."""

import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fl_dp.base.atomic import write_text
from fl_dp.base.config.schema import Config, flattened
from fl_dp.experiments.audit.attack import Audit, Verdict
from fl_dp.experiments.audit.game import Game
from fl_dp.experiments.audit.roc import Curve, roc_plot
from fl_dp.privacy.guarantee import epsilon_text
from fl_dp.results import written
from fl_dp.results.record import privacy_record, versions
from fl_dp.results.report.templates import BASE, template
from fl_dp.results.wording import describe, headline, meaning

AUDIT_FORMAT = 1

_TESTS = {
    "f_dp": "The test is the f-DP test. Its refutation is valid for any mechanism, and its figure "
    "is a lower bound on ε if the true trade-off curve is Gaussian.",
    "f_dp_renyi": "The test is the f-DP test, on the curves that Rényi accounting allows. Its "
    "refutation is valid for any mechanism, and its figure is a lower bound on any ε so accounted.",
    "steinke": "The test is that of Steinke, Nasr and Jagielski, which holds for any mechanism. "
    "On Gaussian noise with sampling it finds only large errors.",
}
RECORD, PAGE = "audit.json", "audit.html"

_COLOURS = {"steady": "#0072b2", "flipping": "#009e73"}
_TEMPLATE = (
    BASE
    + """
<p{% if record.refuted %} class="alert"{% endif %}><strong>{{ conclusion }}</strong></p>
{% if warning %}<p class="alert">{{ warning }}</p>{% endif %}
<h2>The attack against what the guarantee allows</h2>
<img src="{{ plot }}" alt="The attack's ROC curve, and the best that the claim allows">
<p class="aside">Under a true claim no attack rises above the dashed curve, except by chance. At the
left of the second plot each point rests on a few canaries, so chance moves it most there.</p>
<table class="figures">
<tr><th>Canaries</th><th>Number</th><th>Guesses</th><th>Right</th><th>ε is at least</th></tr>
{% for trial in record.trials %}
<tr><td>{{ trial.kind }}</td><td>{{ trial.canaries }}</td><td>{{ trial.guesses }}</td>
<td>{{ trial.correct }}</td><td>{{ bound_text(trial.epsilon_lower_bound) }}</td></tr>
{% endfor %}
</table>
<h2>What is claimed</h2>
{{ guarantees(pair) }}
{{ bullets("What was tested", record.notes) }}
<h2>Settings</h2>
{{ listing("Every setting and version", settings) }}
</body>
</html>
"""
)


def audit_record(verdict: Verdict, config: Config) -> dict[str, Any]:
    audit, game = verdict.audit, verdict.audit.game
    return {
        "format": AUDIT_FORMAT,
        "claimed_epsilon": game.claim.epsilon,
        "epsilon_lower_bound": verdict.epsilon_lower_bound,
        "confidence": audit.confidence,
        "refuted": verdict.refuted,
        "adversary": game.adversary,
        "test": audit.test,
        "greatest_possible_bound": audit.reach,
        "trials": [
            {"kind": finding.kind, **asdict(finding.tally), "epsilon_lower_bound": finding.epsilon}
            for finding in verdict.findings
        ],
        "notes": [_TESTS[audit.test], *_differences(game, config)],
        **privacy_record(game.plan, game.plan.planned()),
        "config": asdict(replace(config, resume=None)),
        "versions": versions(),
    }


def out_of_reach(audit: Audit) -> str | None:
    """Return a warning if the claim is too weak for any outcome to refute it."""
    game = audit.game
    if audit.reach > game.claim.epsilon:
        return None
    remedy = "more noise, fewer rounds or more --canaries"
    if game.plan.planned().public.epsilon < game.claim.epsilon:
        remedy = f"--adversary public, {remedy}"
    return (
        f"No outcome can refute ε = {epsilon_text(game.claim.epsilon)}: with {game.canaries:,} "
        f"canaries a perfect attack shows only {bound_text(audit.reach)}. Audit with {remedy}."
    )


def bound_text(epsilon: float) -> str:
    """Round down, so that it is still a lower bound."""
    return f"{math.floor(epsilon * 100) / 100:.2f}"


def conclusion(record: dict[str, Any]) -> str:
    figures = (
        f"Against the {record['adversary']} the claim is ε = "
        f"{epsilon_text(record['claimed_epsilon'])}, and the attack shows ε ≥ "
        f"{bound_text(record['epsilon_lower_bound'])} at "
        f"{100 * record['confidence']:g}% confidence."
    )
    if record["refuted"]:
        return (
            f"Refuted. {figures} A sound mechanism is refuted in up to "
            f"{100 * (1 - record['confidence']):.6g}% of audits, so confirm with another seed."
        )
    return f"Not refuted. {figures} That does not prove the claim."


def audit_text(record: dict[str, Any]) -> str:
    trials = (
        f"{trial['canaries']:,} {trial['kind']} canaries: {trial['correct']:,} of "
        f"{trial['guesses']:,} guesses were right."
        for trial in record["trials"]
    )
    notes = (f"- {note}" for note in record["notes"])
    guarantees = describe(record["privacy"], record["risk"])
    return "\n".join([guarantees, "", *trials, *notes, "", conclusion(record)])


def _differences(game: Game, config: Config) -> list[str]:
    """Say what the audit ran, and each way in which that is not the user's run."""
    plan = game.plan
    notes = [
        f"The run was played {game.runs:,} time{'s' * (game.runs > 1)} on engine={config.engine}, "
        "with your noise, clipping, schedule and budgets. The data, the model and the optimisers "
        f"were the audit's own; its model has as many tensors as yours ({len(plan.clipper.sizes)})."
    ]
    if plan.by_client:
        notes.append("Each client has its own noise. Only those with the worst ε held canaries.")
    if plan.own_noise:
        notes.append(
            f"The claim is that of your own {plan.own_noise.name}. The attack is made for Gaussian "
            "and Laplace noise, so one made for yours may show more."
        )
    if game.sees_releases and game.adversary == "public":
        notes.append(
            "The public claim is the server's here, so the attacker had the server's view."
        )
    if game.sees_releases and config.engine_may_sum and not plan.mechanism.clips_examples:
        notes.append(f"The {config.engine} engine ran one client at a time, to show each release.")
    if game.needs_cohort and game.replies < plan.sampler.per_round:
        notes.append(f"Replies were held to the {game.replies:,} a round that ε counts on.")
    if config.clients.dropout:
        notes.append("No canary dropped out, which is the worst case.")
    if plan.mechanism.clips_examples and game.sampling[1] > 1:
        notes.append(
            "The claim allows for an attacker who sees each step; this one saw each round."
        )
    if plan.dp.adaptive.enabled:
        notes.append(
            "The claim also pays for the count of clipped updates, which was not attacked."
        )
    if plan.adds_skellam:
        notes.append(
            f"Its model also has as many values as yours ({sum(plan.clipper.sizes):,}), so the "
            "rounding, the modulus and the noise were those of your run."
        )
    elif plan.loss_depends_on_size:
        notes.append(
            "The claim pays for a change in every weight, and a canary moves one in a tensor, so "
            "expect a bound far below the claim."
        )
    if plan.trust.needs_secure_sum:
        notes += _of_secure_sums(game, masked=config.engine == "flower")
    return notes


def _of_secure_sums(game: Game, *, masked: bool) -> list[str]:
    masks = "ran, and was not attacked" if masked else "did not run, since its masks cancel"
    notes = [f"The attacker saw no single client's share. Secure aggregation {masks}."]
    if not (colluders := game.replies - game.plan.honest(game.replies)):
        return notes
    who = f"{colluders:,} colluding client{'s' * (colluders > 1)} a round"
    if masked:
        return [*notes, f"The claim allows for {who}, whose noise this attacker did not know."]
    return [*notes, f"As the claim allows, the noise of {who} was left out of the sums."]


def write_audit(verdict: Verdict, record: dict[str, Any], folder: Path, *, page: bool) -> None:
    write_text(folder / RECORD, json.dumps(record, indent=2, allow_nan=False) + "\n")
    if page:
        written.write(folder, {PAGE: _page(verdict, record)})


def _page(verdict: Verdict, record: dict[str, Any]) -> str:
    game = verdict.audit.game
    curves = [
        Curve(f"The attack on {each.kind} canaries", _COLOURS[each.kind], each.heads, each.scores)
        for each in verdict.findings
    ]
    return template(_TEMPLATE).render(
        title="Audit of the claimed ε",
        record=record,
        conclusion=conclusion(record),
        warning=out_of_reach(verdict.audit),
        plot=roc_plot(curves, game.loss.true_positive_rate, game.claim.epsilon),
        bound_text=bound_text,
        pair=[
            (headline(name, stated), meaning(name, stated, record["risk"][name]))
            for name, stated in record["privacy"].items()
        ],
        settings=flattened(record["config"] | {"versions": record["versions"]}),
    )
