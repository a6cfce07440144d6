"""The script by which `make setup` gets Java, on a PATH that holds only stand-ins and the tools that it needs."""

import shutil
import subprocess

import pytest

from tests.outputs import ROOT

JAVA = 'echo "  java.home = {home}"; echo "  java.specification.version = {version}"'


@pytest.fixture
def machine(tmp_path):
    """Takes the shell code of each program, and returns the script's result. The user is not root."""
    path = tmp_path / "bin"
    for folder in (path, tmp_path / "venv/bin"):
        folder.mkdir(parents=True)
    for tool in ("bash", "cat", "cp", "env", "ln", "mkdir", "sed"):
        (path / tool).symlink_to(shutil.which(tool))
    script = tmp_path / "script"  # that looks for no Java outside this folder
    text = (ROOT / "deploy/prerequisites.sh").read_text()
    script.write_text(text.replace("/usr/lib{", "lib{").replace("/opt/openjdk", "/none"))

    def run(**programs):
        usual = {"id": "echo 1000", "new-java": JAVA.format(home="/new", version=17)}
        for name, code in (usual | programs).items():
            (path / name).write_text(f"#!/bin/sh\n{code}\n")
            (path / name).chmod(0o755)
        command, environment = ["bash", script, "java", tmp_path / "venv"], {"PATH": str(path), "JAVA_HOME": "gone"}
        return subprocess.run(command, cwd=tmp_path, env=environment, input="", capture_output=True, text=True)

    return run


APT = 'case "$*" in *openjdk-21*) mkdir -p lib/jvm/21/bin; cp bin/new-java lib/jvm/21/bin/java;; *) exit 100;; esac'
SUDO = 'test "$1" = -n || exec "$@"'
CONDA = "mkdir -p venv/jvm/bin; cp bin/new-java venv/jvm/bin/java"


@pytest.mark.parametrize(
    ("programs", "home"),
    [
        ({"java": JAVA.format(home="/own", version=21), "apt-get": APT, "sudo": SUDO}, "/own"),
        ({"java": JAVA.format(home="/old", version=1.8), "apt-get": APT, "sudo": SUDO}, "/new"),
        ({"apt-get": APT, "id": "echo 0"}, "/new"),
        ({"apt-get": APT, "sudo": "exit 1", "micromamba": CONDA}, "/new"),
    ],
)
def test_a_recent_java_is_found_or_installed(machine, tmp_path, programs, home):
    done = machine(**programs)
    assert done.returncode == 0, done.stderr
    assert str((tmp_path / "venv/bin/java").readlink()) == f"{home}/bin/java"


def test_the_command_is_named_where_nothing_can_be_installed(machine):
    done = machine(**{"apt-get": APT, "sudo": "exit 1"})
    assert done.returncode == 1
    assert "sudo apt-get install openjdk-17-jre-headless" in done.stderr
