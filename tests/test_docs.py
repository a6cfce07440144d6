"""The docs against the product."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psembed
from psembed.pipeline.algorithms.registry import all_settings
from psembed.pipeline.cli import COMMANDS, GROUPS, main
from psembed.pipeline.settings import flag
from tests.outputs import ROOT

MANUAL = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
PAGES = {path: path.read_text(encoding="utf-8") for path in [*MANUAL, ROOT / "CHANGELOG.md"]}
TEXT = "".join(PAGES[path] for path in MANUAL)
REFERENCE = PAGES[ROOT / "docs/reference.md"]
NAMES = [name for names in COMMANDS.values() for name in names]
MOST_WORDS = 32_000
# Files and folders that the docs name, and that a user or a job makes.
MADE_ELSEWHERE = {"data/", "former/", "nodes/", "pipeline.py", "pod.yaml", "targets/", "test/", "train/"}


def flags_of(command):
    return {
        option for parameter in main.get_command(None, command).params for option in parameter.opts if "--" in option
    }


def checked_out():
    """The project's own files. The stored runs among them stand for the files that a run has."""
    for folder, children, files in os.walk(ROOT):
        children[:] = [name for name in children if not re.match(r"\.(?!ci$)|_|(out|dist|build)$", name)]
        yield from (Path(folder, name) for name in files)


def sources(*suffixes):
    return {path: path.read_text(encoding="utf-8") for path in checked_out() if path.suffix in suffixes}


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", PAGES[page], flags=re.MULTILINE | re.DOTALL)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose, re.M)]


def is_broken(link, folder):
    target, _, anchor = link.partition("#")
    path = (folder / target).resolve()
    return not path.exists() or bool(anchor and anchor not in anchors(path))


def test_every_command_setting_and_public_name_is_documented():
    flags = {*map(flag, all_settings().model_fields), *(own for name in NAMES for own in flags_of(name))}
    words = {*re.findall(r"--[a-z-]+", TEXT), *map(flag, re.findall(r"`(\w+)`", TEXT))}
    assert sorted(flags - words - {word.replace("--no-", "--") for word in words}) == []
    assert [name for name in NAMES if f"`{name}" not in REFERENCE] == []
    assert [name for name in psembed.__all__ if f"`psembed.{name}" not in REFERENCE] == []


def test_help_has_every_command_in_one_group(offline):
    assert sorted(name for names in GROUPS.values() for name in names) == sorted(NAMES)
    sections = dict(re.findall(r"^(\w[^\n]*):\n((?:  .*\n)+)", offline("--help").stdout, re.MULTILINE))
    assert {title: re.findall(r"^  (\S+)", sections[title], re.MULTILINE) for title in GROUPS} == GROUPS


def test_help_does_not_load_spark():
    script = "import sys, psembed.pipeline.cli as cli; cli.main(standalone_mode=False); print('pyspark' in sys.modules)"
    said = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True, check=True).stdout
    assert re.search(r"^  run +Embed the graph in EDGES, and publish the vectors in OUT\.$", said, re.MULTILINE)
    assert said.endswith("False\n")


def test_exit_codes_are_as_documented():
    rows = re.findall(r"^\| (\d+) \| `psembed\.(\w+)`", REFERENCE, re.MULTILINE)
    errors = {name: getattr(psembed, name).exit_code for name in psembed.__all__ if name.endswith("Error")}
    assert {name: int(code) for code, name in rows} == errors


def test_the_flags_in_examples_exist():
    examples = re.findall(r"^psembed ([\w-]+) ([^#\n]*)", TEXT, re.MULTILINE)
    checked = 0
    for name, arguments in examples:
        if name in NAMES:
            assert set(re.findall(r"--[a-z-]+", arguments)) <= flags_of(name), (name, arguments)
            checked += 1
    assert checked > 20


def test_links_lead_to_a_file_and_a_heading():
    broken = [
        (path.name, link)
        for path, text in PAGES.items()
        for link in re.findall(r"\]\((?!https?:)([^)]*)\)", text)
        if is_broken(path.name + link if link.startswith("#") else link, path.parent)
    ]
    assert broken == []
    for text in PAGES.values():
        assert set(re.findall(r"\w\]\[([\w.-]+)\]", text)) == set(re.findall(r"^\[(.+)\]: http", text, re.MULTILINE))


def test_the_readme_leads_to_every_page():
    assert [path.name for path in MANUAL[1:] if f"({path.relative_to(ROOT)}" not in PAGES[MANUAL[0]]] == []


def test_the_pages_that_the_source_names_exist():
    links = [
        (path.name, link)
        for path, text in sources(".py", ".sh", ".proto", ".yaml", ".yml", ".html", ".js", ".ipynb").items()
        for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", text)
    ]
    assert len(links) > 20
    assert [(name, link) for name, link in links if is_broken(link, ROOT)] == []


def test_named_files_and_folders_exist():
    """A name may leave out the folders above it."""
    text = "".join(PAGES.values())
    files = r"[\w.-]+\.(?:py|sh|proto|ipynb|ya?ml|cfg|toml)"
    named = {
        *re.findall(rf"`((?:[a-z][\w.-]*/)+|(?:[\w.-]+/)*{files})`", text),
        *re.findall(r"[`\s]((?:benchmarks|deploy|examples|protos|psembed|tests|\.ci)/[\w/.-]*\w)", text),
        *(f"benchmarks/{module}.py" for module in re.findall(r"-m benchmarks\.(\w+)", text)),
    }
    paths = "".join(f"/{path.relative_to(ROOT)}/\n" for path in checked_out())
    assert len(named) > 40
    missing = [name for name in named - MADE_ELSEWHERE if f"/{name.rstrip('/')}/" not in paths]
    assert not missing, " ".join(missing)


def test_troubleshooting_quotes_the_real_messages():
    product = "".join(text for path, text in sources(".py").items() if ROOT / "tests" not in path.parents)
    quoted = re.findall(r'"([^"]+)"', " ".join(PAGES[ROOT / "docs/troubleshooting.md"].split()))
    assert len(quoted) > 20
    assert [message for message in quoted if message not in product] == []


def test_the_manual_stays_short():
    assert len(TEXT.split()) < MOST_WORDS
