"""Print errors and warnings, without any credential that was typed."""

import glob
import re
import sys
import traceback
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from streampca._errors import PlanError
from streampca._secrets import is_secret, scrubbed, without_values

_PAIR = re.compile(r"([\w.-]+)[=:](.+)", re.DOTALL)


class Voice:
    def __init__(self, words: Sequence[str]) -> None:
        pairs = [(flag, value) for flag, value in pairwise(words) if re.fullmatch(r"-\S+", flag)]
        for word in words:
            if found := _PAIR.fullmatch(word):
                pairs.append((found[1], found[2]))
                pairs += re.findall(r"^([\w.-]+)=(.+)", found[2])  # After --flag=.
        self._typed = [value for key, value in pairs if is_secret(key, value)]

    def say(self, text: str) -> None:
        print(scrubbed(without_values(text, self._typed)), end="", file=sys.stderr)

    def say_traceback(self, *error: Any) -> None:
        self.say("".join(traceback.format_exception(*error)))


def refuse_option_as_path(path: str) -> None:
    """With its flag forgotten, secret=VALUE would become the name of an output."""
    found = re.fullmatch(r"([\w.-]+)=(.+)", path)
    if found and is_secret(found[1], found[2]) and not glob.glob(path):  # noqa: PTH207
        raise PlanError(
            f"{found[1]}=... stands where a path is wanted. Put --storage-options before it, or "
            "./ if it is a path."
        )
