"""The manual against the product. The engines' examples run with the engines' tests."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from kvcached.config import load_config
from tests.support import run_cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("names", ["README.md", "docs/client.md docs/eviction.md"])
def test_the_client_examples_run(daemon, monkeypatch, names):
    monkeypatch.setenv("KVCACHED_UDS", str(daemon.uds))
    texts = [text for name in names.split() for text in examples(ROOT / name, "python")]
    # Later examples go on from the first, whose `with` has closed its client.
    subprocess.run([sys.executable, "-c", "\ncache = Client()\n".join(texts)], check=True)
    assert daemon.client().stats().hits >= 2


@each_page
def test_config_examples_load_without_a_warning(page, tmp_path, caplog, monkeypatch):
    # Some name plugins of the example package, which is not installed here.
    monkeypatch.setattr("kvcached.plugins.installed_name", lambda group, name: name)
    for text in examples(page, "toml"):
        if re.search(r"^\[(kv|cluster|security)\b", text, re.M):
            (tmp_path / "config.toml").write_text(text)
            load_config(tmp_path / "config.toml")
    assert not caplog.text


@each_page
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    makefiles = "".join(file.read_text() for file in [ROOT / "Makefile", *ROOT.glob("make/*.mk")])
    for target in re.findall(r"(?:`|^ *)make ([a-z0-9-]+)[` \n]", text, re.M):
        assert re.search(rf"^([\w-]+ )*{target}[ :]", makefiles, re.M), target
    assert page.name == "README.md" or f"(docs/{page.name}" in PAGES[0].read_text()


def test_the_commands_in_examples_have_those_options():
    helps = {}
    for page in PAGES:
        script = "\n".join(examples(page, "sh")).replace("\\\n", " ")
        for command, rest in re.findall(r"(?:^|bin/|' |\| )kvcached ([a-z]+)\b(.*)", script, re.M):
            words = shlex.split(rest.partition("|")[0], comments=True)
            if command not in helps:
                helps[command] = run_cli(command, "--help")
            assert helps[command].returncode == 0, f"{page.name}: {command}"
            for option in (word.partition("=")[0] for word in words if word.startswith("--")):
                assert option in helps[command].stdout, f"{page.name}: {command} {option}"
    assert helps


def test_the_tests_that_the_guarantees_name_exist():
    page = (ROOT / "docs/guarantees.md").read_text()
    named = re.findall(r"\[([\w ]+)\]\(\.\./(tests/[^)]+)\)", page)
    for words, path in named:
        assert f"def test_{words.replace(' ', '_')}(" in (ROOT / path).read_text(), words
    assert named
