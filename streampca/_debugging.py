"""The two ways to look into a doubtful number: the log of choices, and no fast paths."""

import logging
import os

from streampca._options import checked, switch

log = logging.getLogger("streampca")
_SETTING = "STREAMPCA_FAST_PATHS"


def fast_paths_are_on() -> bool:
    return bool(checked(_SETTING, switch, os.environ.get(_SETTING, "on")))
