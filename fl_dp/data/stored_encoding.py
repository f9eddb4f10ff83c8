"""From what a run stored to the encoding of its inputs."""

from typing import Any

from fl_dp.base.errors import InputError
from fl_dp.data.arrays.encoding import ArrayEncoding, ImageEncoding
from fl_dp.data.encoding import Encoding
from fl_dp.data.raw import PictureEncoding
from fl_dp.data.tables.encoding import TableEncoding
from fl_dp.data.tables.texts import TextEncoding

_KINDS: dict[str, Any] = {
    "table": TableEncoding,
    "arrays": ArrayEncoding,
    "images": ImageEncoding,
    "text": TextEncoding,
    "pictures": PictureEncoding,
}


def encoding_from(stored: Any) -> Encoding:
    """The encoding whose `as_json` gave `stored`."""
    kind = stored.get("kind") if isinstance(stored, dict) else None
    if not isinstance(kind, str) or kind not in _KINDS:
        raise InputError(
            f"The stored encoding is of the kind {kind!r}, and this fl-dp knows "
            f"{', '.join(_KINDS)}. Upgrade fl-dp, or copy the file again."
        )
    encoding: Encoding = _KINDS[kind].from_json(stored)
    return encoding
