"""Runs the examples of README.md and of every page under docs/.

- The ```python blocks of a page run in order as one script, `shop.py`, in an empty directory.
- A ```python or ```yaml block whose first line is a comment with a file name, such as `# stampbus.yaml` or
  `# orders.py`, is saved under that name before the script starts, and a Python file is imported at that block.
- The script's functions named `test_...` that take no arguments are called at the end.
- A ```yaml block with a top-level key of stampbus's configuration must load. Placeholders get dummy values.
- A fragment that cannot run is fenced as ```py, which is only compiled, or as ```yml, which is only parsed.
- Relative links must point to an existing file.

Examples that run may use only in-memory:// and sqlite:///.
"""

import ast
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import yaml

from stampbus import App, ConfigError
from stampbus.config.models import MessengerConfig

REPOSITORY_ROOT = Path(__file__).parents[2]
PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").rglob("*.md"))]
FENCE_PATTERN = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
DATABASE_DSN = "sqlite:///dummy.db"
CALL_TESTS_SOURCE = """
for _name, _test in list(globals().items()):
    if _name.startswith("test_") and not _test.__code__.co_argcount:
        _test()
"""


def extract_blocks(page, *languages):
    return [
        textwrap.dedent(code) for _, language, code in FENCE_PATTERN.findall(page.read_text()) if language in languages
    ]


def extract_configs(page):
    def is_config(document):
        keys = set(document) if isinstance(document, dict) else set()
        return "kind" not in keys and bool(keys & {"framework", "messenger", *MessengerConfig.model_fields})

    return [block for block in extract_blocks(page, "yaml") if any(map(is_config, yaml.safe_load_all(block)))]


def parse_file_name(block):
    return match[1] if (match := re.match(r"# (\w[\w/]*\.(?:py|yaml))\n", block)) else None


def replace_placeholders(block, dsn):
    block = re.sub(r"(?i)%(env|file)\([^()]*(dsn|_url)[^()]*\)%", dsn, block)
    return re.sub(r"%(env|file)\([^()]*\)%", "dummy", block)


def parametrize_pages(predicate=bool):
    pages = [page for page in PAGES if predicate(page)]
    return pytest.mark.parametrize("page", pages, ids=[str(page.relative_to(REPOSITORY_ROOT)) for page in pages])


@parametrize_pages(lambda page: extract_blocks(page, "python"))
def test_python_examples_run(page, tmp_path):
    for block in extract_blocks(page, "python", "yaml"):
        if name := parse_file_name(block):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(replace_placeholders(block, DATABASE_DSN))
    script_parts = [
        f"from {name.removesuffix('.py').replace('/', '.')} import *\n" if (name := parse_file_name(block)) else block
        for block in extract_blocks(page, "python")
    ]
    script = tmp_path / ("page.py" if (tmp_path / "shop.py").exists() or (tmp_path / "shop").exists() else "shop.py")
    script.write_text("\n".join([*script_parts, CALL_TESTS_SOURCE]))
    env = {name: value for name, value in os.environ.items() if not name.startswith(("STAMPBUS_", "OTEL_"))}
    env["DATABASE_URL"] = DATABASE_DSN
    result = subprocess.run([sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=90)
    assert result.returncode == 0, result.stderr


@parametrize_pages(extract_configs)
def test_config_examples_load(page, tmp_path, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgresql://localhost/shop")
    for block in extract_configs(page):
        errors = []
        # Loading opens no connection. The options next to a DSN placeholder must be valid for at least one broker.
        for dsn in (dsns := ["redis://localhost", "postgresql://localhost/shop", "amqp://localhost"]):
            (tmp_path / "stampbus.yaml").write_text(replace_placeholders(block, dsn))
            try:
                App(tmp_path / "stampbus.yaml")
            except ConfigError as error:
                errors.append(str(error))
        assert len(errors) < len(dsns), errors


@parametrize_pages()
def test_fragments_parse_and_relative_links_resolve(page):
    for block in extract_blocks(page, "py"):
        compile(block, page.name, "exec", ast.PyCF_ONLY_AST)
    for block in extract_blocks(page, "yml"):
        list(yaml.safe_load_all(block))
    links = re.findall(r"\]\((?![a-z]+:|#)([^)#\s]+)", FENCE_PATTERN.sub("", page.read_text()))
    assert [link for link in links if not (page.parent / link).exists()] == []
