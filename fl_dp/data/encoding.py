"""Opens the encoding that a run stored. Any upgrade of an older form belongs here."""

from typing import Any

from fl_dp.base.config.schema import validated
from fl_dp.base.errors import InputError
from fl_dp.data.arrays import ArrayEncoding, ImageEncoding
from fl_dp.data.raw import PictureEncoding
from fl_dp.data.source import Encoding
from fl_dp.data.tables.encoding import TableEncoding
from fl_dp.data.tables.texts import TextEncoding

_KINDS: dict[str, type[Encoding]] = {
    "table": TableEncoding,
    "arrays": ArrayEncoding,
    "images": ImageEncoding,
    "text": TextEncoding,
    "pictures": PictureEncoding,
}


def encoding_from(stored: Any) -> Encoding:
    """Check and return the encoding whose `as_json` gave `stored`."""
    kind = stored.get("kind") if isinstance(stored, dict) else None
    if not isinstance(kind, str) or kind not in _KINDS:
        raise InputError(
            f"The stored encoding is of the kind {kind!r}, and this fl-dp knows "
            f"{', '.join(_KINDS)}. Upgrade fl-dp, or copy the file again."
        )
    try:
        encoding = validated(_KINDS[kind], stored, "encoding.")
        encoding.check(stored)
    except InputError as error:
        raise InputError(
            f"The stored encoding is damaged. {error} Copy the file from the run again."
        ) from None
    return encoding
