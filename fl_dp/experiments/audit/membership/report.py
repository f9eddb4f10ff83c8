"""The attack's outcome in words, and on a page with its ROC curve."""

import json
from typing import Any

from fl_dp.base.config.schema import flattened
from fl_dp.experiments.audit.membership.outcome import PLURALS, Attack
from fl_dp.experiments.audit.roc import Curve, roc_plot
from fl_dp.privacy.guarantee import epsilon_text
from fl_dp.results.report.templates import BASE, template
from fl_dp.results.wording import headline, meaning

RECORD, PAGE = "membership.json", "membership.html"

_HEADER = ("False positives", "Measured", "Members found", "The ε allows")
_TEMPLATE = (
    BASE
    + """
<p{% if alarming %} class="alert"{% endif %}><strong>{{ conclusion }}</strong></p>
<p>{{ about }}</p>
<table class="figures">
<tr>{% for name in header %}<th>{{ name }}</th>{% endfor %}</tr>
{% for row in rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</table>
<img src="{{ plot }}" alt="The attack's ROC curve, and any bound that the ε sets">
<p class="aside">The curve tries every threshold on all candidates, and chance moves it most at the
left. Go by the table.</p>
<h2>What is claimed</h2>
{{ guarantees(pair) }}
{{ bullets("Limits", record.notes) }}
<h2>Settings</h2>
{{ listing("Every setting and version", settings) }}
</body>
</html>
"""
)


def conclusion(record: dict[str, Any]) -> str:
    epsilon = epsilon_text(record["privacy"]["public"]["epsilon"])
    return {
        "within": f"The attack stays within what ε = {epsilon} allows. A failed attack proves "
        "nothing: a better one may find more.",
        "exceeded": f"The attack finds more than ε = {epsilon} allows, at "
        f"{100 * record['confidence']:g}% confidence. Either the guarantee does not hold, or the "
        "held-out data differs from the training data.",
        "no_bound": "No ε bounds this attack. Where it fails, that proves nothing: a better one "
        "may find more.",
        "unlike": "No verdict: models that saw neither can tell the held-out data from the "
        f"training data (p = {record['likeness']:.1g}), so these figures do not measure "
        "membership, and prove nothing.",
    }[record["verdict"]]


def membership_text(record: dict[str, Any]) -> str:
    table = [_HEADER, *_rows(record)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ("   ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    claim = headline("public", record["privacy"]["public"])
    notes = (f"- {note}" for note in record["notes"])
    return "\n".join([claim, _about(record), "", *lines, "", *notes, "", conclusion(record)])


def _about(record: dict[str, Any]) -> str:
    # The run may go on, and this page stays.
    model = f"This is the model after round {record['rounds_completed']:,}. "
    return model * bool(record["rounds_completed"]) + (
        f"{record['pairs']:,} training {PLURALS[record['unit']]} and as many held-out ones were "
        f"attacked with {record['references']} reference models. The AUC is {record['auc']:.3f}, "
        f"and the intervals are at {100 * record['confidence']:g}%."
    )


def _rows(record: dict[str, Any]) -> list[tuple[str, ...]]:
    def share(row: dict[str, Any], key: str) -> str:
        low, high = row[f"{key}_interval"]
        return f"{row[key]:.2%} ({low:.2%} to {high:.2%})"

    return [
        (
            f"{100 * row['false_positive_rate']:g}%",
            share(row, "false_positives"),
            share(row, "true_positives"),
            "any" if row["allowed"] is None else f"{row['allowed']:.2%}",
        )
        for row in record["rates"]
    ]


def files_of(attack: Attack, record: dict[str, Any]) -> dict[str, str]:
    curve = Curve("The attack", "#0072b2", attack.are_members, attack.scores)
    page = template(_TEMPLATE).render(
        title="Membership inference on the final model",
        record=record,
        conclusion=conclusion(record),
        alarming=record["verdict"] in ("exceeded", "unlike"),
        about=_about(record),
        header=_HEADER,
        rows=_rows(record),
        plot=roc_plot([curve], attack.allowed, attack.guarantees.public.epsilon),
        pair=[
            (headline(name, stated), meaning(name, stated, record["risk"][name]))
            for name, stated in record["privacy"].items()
        ],
        settings=flattened(record["config"] | {"versions": record["versions"]}),
    )
    return {RECORD: json.dumps(record, indent=2, allow_nan=False) + "\n", PAGE: page}
