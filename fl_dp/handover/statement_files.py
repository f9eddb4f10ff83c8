"""`statement.html` and `statement.yaml`. The template is a string, as the report's are."""

from typing import Any

import yaml

from fl_dp.privacy.guarantee import epsilon_text
from fl_dp.results.folder import STATEMENTS
from fl_dp.results.report.pages import template
from fl_dp.results.wording import headline

_PAGE = """<!doctype html>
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
@media print { html { font-size: 7.8pt } body { max-width: none; margin: 0; padding: 0 } }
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
<h1>Privacy statement</h1>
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
<h2>Outside the guarantee</h2>
{{ bullets(outside_the_guarantee) }}
<h2>For the signer to judge</h2>
{{ rows(left_to_the_signer) }}
{% if not do_not_release %}
<div class="sign"><span>Name and role</span><span>Date</span><span>Signature</span></div>
{% endif %}
<p class="aside">SHA-256 of the model: {{ model_sha256 }}.
{% for name, version in versions.items() %}{{ name }} {{ version }}{{ "." if loop.last else "," }}
{% endfor %}<br>{{ basis }}</p>
</body>
</html>
"""


class _Name(str):
    """Always quoted: PyYAML leaves 08 and 1e3 bare, which YAML 1.2 reads as numbers."""


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_representer(
    _Name, lambda dumper, name: dumper.represent_scalar("tag:yaml.org,2002:str", str(name), '"')
)


def statement_files(statement: dict[str, Any]) -> dict[str, str]:
    """The text of each, by its name."""
    html = template(_PAGE).render(statement, headline=headline, epsilon_text=epsilon_text)
    quoted = statement | {"sites": {_Name(site): e for site, e in statement["sites"].items()}}
    data = yaml.dump(quoted, None, _Dumper, allow_unicode=True, sort_keys=False, width=100)
    return dict(zip(STATEMENTS, (html + "\n", data), strict=True))
