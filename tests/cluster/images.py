"""The product's image, on a base made with debootstrap, for machines that reach no image registry.

`python3 -m tests.cluster.images` builds it ahead of the tests, and needs no package.
"""

import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BASE, IMAGE = "psembed-test-base", "psembed-test"
TRUSTED = Path("/usr/local/share/ca-certificates")


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def succeeds(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


def obstacle():
    """Why no image can be built here, if so."""
    if not succeeds("docker", "info"):
        return "there is no Docker engine"
    if not succeeds("docker", "image", "inspect", BASE) and not (shutil.which("debootstrap") and os.geteuid() == 0):
        return "making the base image needs debootstrap, as root"
    return None


def build_base():
    """Debian, trusting what this machine trusts, so that it installs packages from wherever this machine does."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "root")
        call("debootstrap", "--variant=minbase", "bookworm", root)
        shutil.rmtree(root / "var/cache/apt")
        if TRUSTED.is_dir():
            shutil.copytree(TRUSTED, root / TRUSTED.relative_to("/"))
        (root / "etc/pip.conf").write_text("[global]\ncert = /etc/ssl/certs/ca-certificates.crt\n")
        (root / "etc/dpkg/dpkg.cfg.d/no-sync").write_text("force-unsafe-io\n")
        call("tar", "--create", "--file", f"{scratch}/root.tar", "--directory", root, ".")
        call("docker", "import", "--change", "ENV PATH=/usr/sbin:/usr/bin:/sbin:/bin", f"{scratch}/root.tar", BASE)


def build_image():
    with open(__file__) as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # wait for a build that is under way, and then find its layers
        if not succeeds("docker", "image", "inspect", BASE):
            build_base()
        arguments = "--network", "host", "--build-arg", f"BASE={BASE}", "--tag", IMAGE
        call("docker", "build", *arguments, "--file", ROOT / "deploy/Dockerfile", ROOT)


if __name__ == "__main__":
    print(obstacle() or build_image() or f"built {IMAGE}")
