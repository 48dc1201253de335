"""The manual's commands run, its flags exist, and its links lead somewhere.

A page's ``sh`` blocks run in order, and then its ``python`` blocks as one program. A Python block that
opens with a file's name is written there instead. ``console`` blocks need a real disk or a long time, and
are only parsed.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

import durabench
from durabench.cli.app import build
from durabench.runs.workloads import Workload, built_in, load_workload
from durabench.strategies.registry import NAMED
from tests.support.commands import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
REFERENCE = (ROOT / "docs/reference.md").read_text()
APP = typer.main.get_command(build())
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def lines(text):
    return [line for line in text.replace("\\\n", " ").splitlines() if line.strip()]


def run_page(page, folder):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def run(command, status):
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == status, f"{command[-1]}\n{done.stdout}{done.stderr}"

    session = []
    for language, text in blocks(page):
        if language == "python" and (named := re.match(r"# (\w+\.py)\n", text)):
            (folder / named[1]).write_text(text)
        elif language == "python":
            session.append(text)
        elif language == "toml":
            (folder / "example.toml").write_text(text)
            load_workload(str(folder / "example.toml"))
        elif language == "sh":
            for line in lines(text):
                expected = re.search(r"# exits ([0-9]+)$", line)
                run(["sh", "-c", line], int(expected[1]) if expected else 0)
    if session:
        run([sys.executable, "-c", "\n".join(session)], 0)


def parse(words, command=APP):
    """As the command line would, without running anything."""
    if hasattr(command, "commands"):
        return parse(words[1:], command.commands[words[0]])
    return command.make_context("durabench", words)


@each_page
def test_commands_run(page, tmp_path):
    run_page(page, tmp_path)
    assert not list(tmp_path.glob(".durabench-*"))


def test_a_command_that_fails_is_noticed(tmp_path):
    (tmp_path / "page.md").write_text("```sh\ndurabench no-such-command\n```\n")
    with pytest.raises(AssertionError, match="no-such-command"):
        run_page(tmp_path / "page.md", tmp_path)


@each_page
def test_flags_exist(page):
    shown = [line for kind, text in blocks(page) if kind == "console" for line in lines(text)]
    for line in shown:
        found = re.match(r"\$ (?:.*?[ /'\"])?durabench ([a-z][^|>&;#]*)", line)
        if found:
            quote = line[found.start(1) - len("durabench ") - 1]
            arguments = found[1].split(quote)[0] if quote in "'\"" else found[1]
            assert parse(shlex.split(arguments)).params, line


def test_a_flag_that_does_not_exist_is_noticed():
    with pytest.raises(Exception, match="--sizes"):
        parse(["run", "--sizes", "1GiB"])


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}


def flags(command):
    own = [flag for option in command.params for flag in option.opts if flag.startswith("--")]
    return own + [f for sub in getattr(command, "commands", {}).values() for f in flags(sub)]


def test_the_reference_lists_all_that_is_public():
    names = [*flags(APP), *durabench.__all__, *Workload.model_fields, *built_in(), *NAMED]
    missing = {name for name in names if not re.search(rf"[`.]{re.escape(name)}[` (]", REFERENCE)}
    assert not missing


def test_the_readme_leads_to_every_page():
    readme, *pages = PAGES
    links = [f"({page.relative_to(ROOT)})" for page in pages]
    assert [link for link in links if link not in readme.read_text()] == []


@each_page
def test_the_files_that_a_page_names_exist(page):
    """A path with a folder in it starts at the repository or at the package."""
    named = re.findall(r"[` ]((?:\w+/)+[\w-]+\.(?:py|sh))\b", page.read_text())
    starts = (ROOT, ROOT / "src/durabench")
    assert [name for name in named if not any((start / name).exists() for start in starts)] == []


def test_make_run(tmp_path):
    if not (Path(sys.prefix) / ".installed").exists():
        pytest.skip("make would install into this environment, which it did not make.")
    small = "--size 1MiB --rounds 1 --strategy durable --fault none"
    arguments = f"ARGS={shlex.quote(str(tmp_path))} {small} --out {tmp_path / 'out.jsonl'}"
    subprocess.run(["make", "run", f"VENV={sys.prefix}", arguments], cwd=ROOT, check=True)
    assert "durable" in (tmp_path / "out.html").read_text()
