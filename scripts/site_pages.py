"""Hooks for MkDocs. They add the files that the manual links to, which lie outside docs/."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
_MOVED_LINKS = {"](docs/": "](", "](../": "](", "](CHANGELOG.md": "](changelog.md"}


def on_files(files: Any, config: Any) -> Any:
    examples = [*ROOT.glob("configs/*"), ROOT / "scripts/fit.sbatch"]
    for path in (*map(ROOT.joinpath, _PAGES), *examples):
        name = _PAGES.get(path.name) or path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    for old, new in _MOVED_LINKS.items():
        markdown = markdown.replace(old, new)
    return markdown
