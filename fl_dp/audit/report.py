"""An audit's files: its record, and a page with the attack's ROC curve."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from fl_dp.atomic import write_text
from fl_dp.audit.summary import bound_text, conclusion, out_of_reach
from fl_dp.audit.verdict import Verdict
from fl_dp.config.schema import flattened
from fl_dp.privacy.guarantee import epsilon_text
from fl_dp.results import written
from fl_dp.results.report.pages import embedded, template
from fl_dp.results.report.plots import rendered
from fl_dp.results.report.templates import BASE
from fl_dp.results.wording import headline, meaning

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


def write_audit(verdict: Verdict, record: dict[str, Any], folder: Path, *, page: bool) -> None:
    write_text(folder / RECORD, json.dumps(record, indent=2, allow_nan=False) + "\n")
    if page:
        written.write(folder, {PAGE: _page(verdict, record)})


def roc_figure(verdict: Verdict) -> Figure:
    game = verdict.audit.game
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    linear, logarithmic = figure.subplots(1, 2)
    least = 2 / min(finding.tally.canaries for finding in verdict.findings)
    rates = np.union1d(np.geomspace(least, 1, 100), np.linspace(0, 1, 101))
    allowed = game.loss.true_positive_rate(rates)
    claim = f"The most that ε = {epsilon_text(game.claim.epsilon)} allows"
    for axes in (linear, logarithmic):
        for finding in verdict.findings:
            false_rates, true_rates, _ = roc_curve(finding.heads, finding.scores)
            label = f"The attack on {finding.kind} canaries"
            axes.plot(false_rates, true_rates, color=_COLOURS[finding.kind], label=label)
        axes.plot(rates, allowed, "--", color="#d55e00", label=claim)
        axes.plot(rates, rates, ":", color="#888888", label="Guessing")
        axes.set(xlabel="False-positive rate", ylabel="True-positive rate")
    linear.set(xlim=(-0.01, 1), ylim=(0, 1.01), title="The whole curve")
    logarithmic.set(xscale="log", yscale="log", xlim=(least, 1), ylim=(least, 1.1))
    logarithmic.set_title("At few false alarms")
    for axis in (logarithmic.xaxis, logarithmic.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    figure.legend(*linear.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def _page(verdict: Verdict, record: dict[str, Any]) -> str:
    return template(_TEMPLATE).render(
        title="Audit of the claimed ε",
        record=record,
        conclusion=conclusion(record),
        warning=out_of_reach(verdict.audit),
        plot=embedded(rendered(lambda: roc_figure(verdict), ["svg"])["svg"]),
        bound_text=bound_text,
        pair=[
            (headline(name, stated), meaning(name, stated, record["risk"][name]))
            for name, stated in record["privacy"].items()
        ],
        settings=flattened(record["config"] | {"versions": record["versions"]}),
    )
