"""How a command ends when something goes wrong: one line, and an exit code."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fl_dp.base.errors import InputError, RunError, naming_lack_of_memory
from fl_dp.base.signals import exit_code


@contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        with naming_lack_of_memory():
            yield
    except (InputError, RunError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt as stop:
        sys.exit(exit_code(stop))
