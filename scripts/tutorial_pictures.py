"""Run the tutorial's Python code, and copy its pictures, and the biplot, to docs/images."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

from sklearn.datasets import load_iris

import streampca

DOCS = Path(__file__).resolve().parents[1] / "docs"


def draw_biplot() -> None:
    iris = load_iris(as_frame=True)
    flowers = iris.data.assign(species=iris.target_names[iris.target])
    data = streampca.open_data(flowers, exclude="species")
    model = streampca.fit(data, standardize=True)
    model.plot_biplot(model.transform(data), color="species").savefig("biplot.png", dpi=80)


def main() -> None:
    text = (DOCS / "tutorial.md").read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
        draw_biplot()
        for picture in Path().glob("*.png"):
            shutil.copy(picture, DOCS / "images")


if __name__ == "__main__":
    main()
