"""MkDocs hooks: the reference, the changelog, and formulas as MathML, which needs no script."""

import html
import json
import re
import sys
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.structure.files import File

sys.path.insert(0, str(Path(__file__).parent))
from public_names import PAGES, public_names, returned_classes

FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.S)


def on_files(files, config):
    for page, modules in PAGES.items():
        text = reference_page(page, modules)
        files.append(File.generated(config, f"reference/{page}.md", content=text))
    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "changelog.md", content=changelog.replace("](docs/", "](")))
    return files


def reference_page(page, modules):
    parts = [f"# Reference: {page}"]
    for module in modules:
        parts += [f"::: {path}" for path in sorted(public_names(module), key=str.lower)]
    if page == "basinscope":
        for path, (_, members) in returned_classes().items():
            options = {"members": members, "merge_init_into_class": False}
            parts.append(f"::: {path}\n    options: {json.dumps(options)}")
    return "\n\n".join(parts)


def on_page_content(content, **_):
    def mathml(match):
        tag, latex = match[1], html.unescape(match[2])
        formula = convert(latex, display="block" if tag == "div" else "inline")
        return f'<{tag} class="formula">{formula}</{tag}>'

    return FORMULA.sub(mathml, content)
