"""The pages' Jinja templates. They are Python strings because Flower's bundle drops .html files."""

from base64 import b64encode
from functools import cache

from jinja2 import Environment, StrictUndefined, Template

from fl_dp.results.report.comparison import value_text
from fl_dp.results.scores import score_label, score_text, score_title

BASE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>fl-dp: {{ title }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.6rem; margin-bottom: .2rem }
h2 { font-size: 1.2rem; margin: 2rem 0 .5rem }
img { width: 100%; margin-top: 1rem }
.scroll { overflow-x: auto }
.long { max-height: 30rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem 1.4rem .3rem 0; text-align: left; vertical-align: top;
  border-bottom: 1px solid #ddd }
.figures :is(th, td):not(:first-child) { text-align: right; white-space: nowrap }
.figures.wide th:not(:first-child) { white-space: normal }
.wide th { vertical-align: bottom }
caption { text-align: left; color: #555 }
td small { display: block; color: #555 }
.aside { color: #555; font-size: .9rem; margin: .4rem 0 }
.alert { background: #fdf0e6; border-left: 4px solid #d55e00; padding: .6rem 1rem }
.pair { display: flex; flex-wrap: wrap; gap: .6rem; margin: .5rem 0 }
.pair p { flex: 1 1 22rem; margin: 0; padding: .6rem 1rem; background: #f2f6f9 }
.bar { width: 14rem; height: .7rem; margin-top: .4rem; background: #e8e8e8 }
.bar div { height: 100%; background: #0072b2 }
summary { cursor: pointer; margin: .4rem 0 }
</style>
</head>
<body>
<h1>{{ title }}</h1>
{% macro guarantees(pair) %}
<div class="pair">
{% for headline, meaning in pair %}<p><strong>{{ headline }}</strong><br>{{ meaning }}</p>
{% endfor %}
</div>
{% endmacro %}
{% macro bullets(heading, texts) %}
{% if texts %}<h2>{{ heading }}</h2>
<ul>{% for text in texts %}<li>{{ text }}</li>{% endfor %}</ul>{% endif %}
{% endmacro %}
{% macro listing(heading, settings) %}
<details><summary>{{ heading }}</summary><table>
{% for key, value in settings.items() %}<tr><td>{{ key }}</td><td>{{ value | value }}</td></tr>
{% endfor %}
</table></details>
{% endmacro %}
"""

RUN = (
    BASE
    + """
<p class="aside">{{ about }}</p>
{% if run.status != "finished" %}<p class="alert">{{ ending }} {{ run.error or "" }}</p>{% endif %}
{% if record.scores or not (record.coefficients or record.private_scores) %}
<p>On the {{ record.evaluated_on }} set
{{- "" if record.coefficients else " after round %d" % record.rounds_completed }}:
{% for name, value in record.scores.items() %}
{{ name | score_label }} <strong>{{ value | score }}</strong>{{ "." if loop.last else "," }}
{% else %}no finite score.{% endfor %}</p>
{% endif %}
<h2>The guarantee</h2>
{% for correction in run.corrections %}<p class="alert">{{ correction }}</p>{% endfor %}
{{ guarantees(pair) }}
{% for line in collusion %}<p>{{ line }}</p>{% endfor %}
{{ bullets(projection[0].removesuffix(":"), projection[1:]) if projection }}
{{ bullets("Limits", record.caveats) }}
{{ bullets("Warnings", record.warnings) }}
{% for section in sections %}
<h2>{{ section.heading }}</h2>
{% if section.finding %}<p>{{ section.finding }}</p>{% endif %}
{% if section.plot == "calibration" and calibration %}
<img src="{{ calibration }}" alt="The mean outcome against the mean prediction, for each bin">
{% elif section.plot == "forest" and forest %}
<img src="{{ forest }}" alt="A forest plot of the table below">
{% endif %}
{% for table in section.tables %}
{% if not loop.first %}<details><summary>{{ table.title }}</summary>{% endif %}
<div class="scroll long"><table class="figures wide">
{% if loop.first and table.title %}<caption>{{ table.title }}</caption>{% endif %}
<tr>{% for name in table.header %}<th>{{ name }}</th>{% endfor %}</tr>
{% for row in table.rows %}
<tr>{% for text, under in row %}
<td>{{ text }}{% if under %}<small>{{ under }}</small>{% endif %}</td>{% endfor %}</tr>
{% endfor %}
</table></div>
{% if not loop.first %}</details>{% endif %}
{% endfor %}
{% for note in section.notes %}<p class="aside">{{ note }}</p>{% endfor %}
{% endfor %}
{% if plot %}
<h2>Round by round</h2>
<img src="{{ plot }}" alt="The score, loss, ε, clipping and signal-to-noise ratio by round">
<p class="aside">Norms are those of updates, or of what else the mechanism clips, before clipping.
Signal-to-noise is the norm of a round's clipped sum over the norm of its noise.</p>
{% endif %}
{% if record.attendance %}
<h2>Which nodes replied</h2>
<p class="aside">How many of the nodes whose turn it was did each, and why.</p>
<div class="scroll long"><table>
<tr><th>Round</th>{% for name in outcomes %}<th>{{ name | replace("_", " ") | capitalize }}</th>
{% endfor %}<th>Why</th></tr>
{% for entry in record.attendance %}
<tr><td>{{ entry.round }}</td>
{% for name in outcomes %}<td>{{ entry.get(name, 0) }}</td>{% endfor %}
<td>{% for absent in entry.reasons %}Node {{ absent.node }} {{ absent.reason }}<br>{% endfor %}</td>
</tr>
{% endfor %}
</table></div>
{% endif %}
{% if record.per_class %}
<h2>By class</h2>
<div class="scroll"><table class="figures">
<tr><th>Class</th><th>Examples</th><th>Accuracy</th><th></th></tr>
{% for entry in record.per_class %}
<tr><td>{{ entry.label }}</td><td>{{ entry.examples }}</td>
{% if entry.accuracy is none %}<td>none</td><td></td>
{% else %}<td>{{ "%.3f" | format(entry.accuracy) }}</td>
<td><div class="bar"><div style="width: {{ (100 * entry.accuracy) | round(1) }}%"></div></div></td>
{% endif %}</tr>
{% endfor %}
</table></div>
{% endif %}
<h2>Settings</h2>
{{ listing("Every setting and version", settings) }}
</body>
</html>
"""
)

COMPARISON = (
    BASE
    + """
{% macro figures(header, rows) %}
<div class="scroll"><table class="figures">
<tr>{% for cell in header %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</table></div>
{% endmacro %}
{% macro link(run) %}
{% set text, address = located(run) %}
{% if address %}<a href="{{ address }}">{{ text }}</a>{% else %}{{ text }}{% endif %}
{% endmacro %}
<p class="aside">{{ about }}</p>
{% for correction, runs in comparison.corrections().items() %}
<p class="alert">{% for run in runs %}{{ link(run) }} {% endfor %}<br>{{ correction }}</p>
{% endfor %}
{% if comparison.others %}
<div class="alert"><strong>These runs did not finish, and count in no mean or plot.</strong>
<div class="scroll"><table>
<tr><th>Folder</th><th>Setting</th><th>Status</th><th>Cause</th></tr>
{% for run in comparison.others %}
<tr><td>{{ link(run) }}</td><td>{{ comparison.other_name(run) }}</td>
<td>{{ run.status }}</td><td>{{ run.error or "" }}</td></tr>
{% endfor %}
</table></div></div>
{% endif %}
{% if answer %}<p><strong>{{ answer }}</strong></p>{% endif %}
{% if plot %}
<img src="{{ plot }}"
  alt="The score against {{ 'the population' if comparison.by_population else 'ε' }}">
<p class="aside">{{ caption }}</p>
{% endif %}
{% if grid and grid.rows[1:] %}
{{ figures(grid.header, grid.rows) }}
{% for note in grid.notes %}<p class="aside">{{ note }}</p>{% endfor %}
{% endif %}
{% if comparison.groups %}
<h2>Results</h2>
{{ figures(rows[0], rows[1:]) }}
<p class="aside">Scores are the mean ± standard deviation over seeds. Each ε is the largest among
the seeds, and is for one run: publishing several runs on the same data costs more.
{% if given %}Some runs describe the objects that they were given by name only.{% endif %}</p>
{% for footnote in footnotes %}<p class="aside">{{ footnote }}</p>{% endfor %}
<h2>What each ε means</h2>
{% for group in comparison.groups %}
<p style="margin-bottom: 0"><strong>{{ rows[loop.index][0] }}</strong>
<span class="aside">Folders: {% for run in group.runs %}{{ link(run) }} {% endfor %}</span></p>
{{ guarantees(pairs[loop.index0]) }}
{% endfor %}
{% endif %}
{{ bullets("Limits", comparison.noted("caveats")) }}
{{ bullets("Warnings", comparison.noted("warnings")) }}
{% if shared %}<h2>Settings</h2>{{ listing("What all runs share", shared) }}{% endif %}
</body>
</html>
"""
)


STATEMENT = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{{ do_not_release[0] if do_not_release else "Privacy statement" }}</title>
<style>
@page { margin: 12mm 14mm }
html { font: 15px/1.35 system-ui, sans-serif; color: #1c1c1c; background: #fff }
body { max-width: 56rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
@media print { html { font: 7.8pt/1.25 Helvetica, Arial, sans-serif }
  body { max-width: none; margin: 0; padding: 0 } }
h1 { font-size: 1.7rem; margin: .4rem 0 .2rem }
h2 { font-size: 1.15rem; margin: .8rem 0 .25rem }
p, ul { margin: .25rem 0 }
ul { padding-left: 1.2rem }
table { border-collapse: collapse; width: 100% }
th, td { padding: .15rem .8rem .15rem 0; text-align: left; vertical-align: top;
  border-top: 1px solid #ddd }
th { width: 9.5rem }
.stop, .caution { border: 3px solid #b00020; padding: .3rem .8rem; margin: .4rem 0 }
.stop strong { font-size: 1.5rem; color: #b00020 }
.caution { border: 1px solid #d55e00; border-left-width: 5px }
.pair { display: flex; flex-wrap: wrap; gap: .5rem; margin: .4rem 0 }
.pair p { flex: 1 1 20rem; margin: 0; padding: .4rem .7rem; border: 1px solid #9ab }
.sites { display: flex; flex-wrap: wrap; gap: 0 1.6rem }
.sign { display: flex; gap: 2rem; margin: 2.6rem 0 .6rem }
.sign span { flex: 1; border-top: 1px solid }
.aside { color: #444; font-size: .9rem }
</style>
</head>
<body>
{% macro bullets(texts) %}<ul>{% for text in texts %}<li>{{ text }}</li>{% endfor %}</ul>
{% endmacro %}
{% macro rows(texts) %}<table>
{% for topic, text in texts.items() %}<tr><th>{{ topic }}</th><td>{{ text }}</td></tr>
{% endfor %}</table>
{% endmacro %}
{% if do_not_release %}
<div class="stop"><strong>{{ do_not_release[0] }}</strong>{{ bullets(do_not_release[1:]) }}</div>
{% endif %}
{% macro named(topic, names, most) %}{% if names %}<strong>{{ topic }}:</strong>
{% for name in names[:most] %}<bdi>{{ name }}</bdi>{{ "" if loop.last else ", " }}{% endfor %}
{%- if names[most:] %}, and {{ names[most:] | length }} more in statement.yaml{% endif %}.
{% endif %}{% endmacro %}
<h1>Privacy statement{% if study.name %}: <bdi>{{ study.name }}</bdi>{% endif %}</h1>
<p>{{ named("Outcome", study.outcome, 10) }}{{ named("Variables", study.variables, 20) }}
{{ named("Sites", [] if sites else study.sites, 24) }}
{{ named("Date", [study.date] if study.date else [], 1) }}</p>
<p>For a model that several clients, such as hospitals or devices, trained together. Differential
privacy limits how much one unit of their data can change what others see: no outcome becomes more
than e<sup>ε</sup> times as likely, but for a slack of δ. A smaller ε is stronger. δ should be far
below one over the number of units.</p>
{% if cautions %}<div class="caution"><strong>Read first</strong>{{ bullets(cautions) }}</div>
{% endif %}
<h2>The guarantee, and what an attacker can do</h2>
<p>The attacker is taken to know all the other data, and to have any amount of computing power.</p>
<div class="pair">
{% for adversary, stated in privacy.items() %}
<p><strong>{{ headline(adversary, stated) }}</strong><br>{{ stated.meaning }}</p>
{% endfor %}
</div>
{% if sites %}<p><strong>Each site's own guarantee.</strong> None is weaker than the above.</p>
<p class="sites">{% for site, epsilon in sites.items() %}
<span><bdi>{{ site }}</bdi>: ε = {{ epsilon_text(epsilon) }}</span>
{% endfor %}</p>
{% endif %}
{% if projection is defined %}<h2>{{ projection }}</h2>
{{ bullets([headline("public", projected_privacy.public),
  headline("server", projected_privacy.server)]) }}
{% endif %}
<h2>How it is achieved</h2>
{{ rows({"Unit of privacy": unit.meaning, "Trust model": trust.meaning,
  "Mechanism": mechanism.meaning, "Accountant": accountant, "Randomness": randomness.meaning,
  "What is released": releases.meaning}) }}
{% if private_scores is defined %}
<p><strong>Scores on the sites' held-out records, within the ε:</strong>
{{ scores_line(private_scores) }}.</p>
{% endif %}
<h2>Outside the guarantee</h2>
{{ bullets(outside_the_guarantee) }}
<h2>For the signer to judge</h2>
{{ rows(left_to_the_signer) }}
{% if not do_not_release %}
<div class="sign"><span>Name and role</span><span>Date</span><span>Signature</span></div>
{% endif %}
<p class="aside">{{ named("In the sites' ledgers as", study.runs, 6) }}
{{ named("Submitted by", study.submitters, 2) }}
SHA-256 of the model: {{ model_sha256 }}.
{% for name, version in versions.items() %}{{ name }} {{ version }}{{ "." if loop.last else "," }}
{% endfor %}<br>{{ basis }}</p>
</body>
</html>
"""


DESCRIPTION = (
    BASE
    + """
<p class="aside">{{ about }}</p>
{% for text in alerts %}<p class="alert">{{ text }}</p>{% endfor %}
<div class="scroll"><table class="figures wide">
<tr>{% for name in header %}<th>{{ name }}</th>{% endfor %}</tr>
{% for row in rows %}
<tr>{% for text, under in row %}
<td>{{ text }}{% if under %}<small>{{ under }}</small>{% endif %}</td>{% endfor %}</tr>
{% endfor %}
</table></div>
<p class="aside">{{ footnote }}</p>
{% for heading, plot in plots.items() %}
<h2>{{ heading }}</h2>
<img src="{{ plot }}" alt="{{ heading }}. description.csv has the figures.">
{% endfor %}
<h2>The guarantee</h2>
{{ guarantees(pair) }}
{% for line in collusion %}<p>{{ line }}</p>{% endfor %}
{{ bullets("Limits", caveats) }}
</body>
</html>
"""
)

STUDY = (
    BASE
    + """
<p>What these runs and descriptions of the same data cost together.</p>
{% if do_not_release %}
<div class="alert"><strong>{{ do_not_release[0] }}</strong>
<ul>{% for text in do_not_release[1:] %}<li>{{ text }}</li>{% endfor %}</ul></div>
{% endif %}
{{ bullets("Read first", cautions) }}
<h2>The guarantee</h2>
{{ guarantees(pair) }}
<p>{{ unit.meaning }}</p>
<p>{{ rule }}</p>
<h2>The parts</h2>
<div class="scroll"><table>
<tr><th>Folder</th><th>What it released</th><th>Trust</th><th>ε server</th><th>ε public</th>
<th>In the sites' ledgers as</th></tr>
{% for part in parts %}
<tr><td>{{ part.name }}</td><td>{{ part.released }}</td><td>{{ part.trust }}</td>
<td>{{ epsilon_text(part.epsilon.server) }}</td><td>{{ epsilon_text(part.epsilon.public) }}</td>
<td>{{ part.runs | join(", ") }}</td></tr>
{% endfor %}
</table></div>
{{ bullets("Outside the guarantee", outside_the_guarantee) }}
</body>
</html>
"""
)


def embedded(svg: bytes | None) -> str | None:
    """Return an address that holds the plot itself."""
    return f"data:image/svg+xml;base64,{b64encode(svg).decode()}" if svg else None


@cache
def template(source: str) -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters.update(
        value=value_text, score=score_text, score_label=score_label, score_title=score_title
    )
    return environment.from_string(source)
