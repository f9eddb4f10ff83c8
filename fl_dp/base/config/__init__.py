"""The config's schema, and its composition from Hydra overrides."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel holds conf/ inside the package, and a checkout beside it.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
