"""Run the tutorial's Python code, and copy the pictures that it saves to docs/images."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"


def main() -> None:
    text = (DOCS / "tutorial.md").read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
        for picture in Path().glob("*.png"):
            shutil.copy(picture, DOCS / "images")


if __name__ == "__main__":
    main()
