"""Builds `cluster/Dockerfile` with no registry. Debian's Python stands in for the base image."""

import os
import shutil
import ssl
import subprocess
from pathlib import Path

from tests.support.chart import ROOT

STATE = ROOT / ".venv" / "pods"
IMAGE, PAUSE = "localhost/mercury-serve", "localhost/pause:1"
_BASE = "localhost/python-base"
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def buildah(*arguments, check=True):
    storage = [
        "--root",
        STATE / "storage",
        "--runroot",
        STATE / "run",
        "--storage-driver",
        "overlay",
    ]
    command = ["buildah", *storage, *arguments]
    return subprocess.run(command, cwd=ROOT, check=check, stdout=subprocess.PIPE, text=True).stdout


def build_images():
    STATE.mkdir(parents=True, exist_ok=True)
    if _BASE not in buildah("images"):
        _build_base()
    # A machine with no route to PyTorch's index gives pip its CPU wheel in a folder.
    wheels = os.environ.get("PIP_FIND_LINKS", "")
    local = ["--volume", f"{wheels}:/wheels:ro", "--build-arg", "TORCH_SOURCE=--find-links /wheels"]
    flags = ["--from", _BASE, "--isolation", "chroot", *local * os.path.isdir(wheels)]
    ignored = ["--ignorefile", "cluster/Dockerfile.dockerignore"]
    print("Building the image, which takes some minutes the first time.", flush=True)
    buildah("build", "--layers", *flags, *ignored, "-f", "cluster/Dockerfile", "-t", IMAGE, ".")
    for name, file in ((f"{IMAGE}:0.2.0", "image.tar"), (PAUSE, "pause.tar")):
        (STATE / file).unlink(missing_ok=True)
        source = name.removesuffix(":0.2.0")
        buildah("push", "--quiet", source, f"docker-archive:{STATE / file}:{name}")
    print(f"The image holds {(STATE / 'image.tar').stat().st_size / 1e6:.0f} MB, uncompressed.")


def _build_base():
    (folder := STATE / "pause").mkdir(exist_ok=True)
    program = b"#include <unistd.h>\nint main(void) { pause(); }"
    subprocess.run(
        ["gcc", "-static", "-xc", "-o", folder / "pause", "-"], input=program, check=True
    )
    _commit(folder, PAUSE, "--entrypoint", '["/pause"]')

    shutil.rmtree(folder := STATE / "debian", ignore_errors=True)
    packages = "--include=python3,python3-pip,python-is-python3,ca-certificates"
    debootstrap = ["debootstrap", "--variant=minbase", packages, "bookworm", folder]
    subprocess.run(debootstrap, check=True, stdout=subprocess.DEVNULL)
    (folder / "usr/lib/python3.11/EXTERNALLY-MANAGED").unlink()
    for cache in ("var/cache/apt", "var/lib/apt/lists"):
        for path in filter(Path.is_file, (folder / cache).rglob("*")):
            path.unlink()
    shutil.copy(ssl.get_default_verify_paths().cafile, folder / _CERTIFICATES.lstrip("/"))
    path = "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    variables = (path, f"SSL_CERT_FILE={_CERTIFICATES}", f"PIP_CERT={_CERTIFICATES}")
    _commit(folder, _BASE, *(f"--env={each}" for each in variables))


def _commit(folder, name, *config):
    container = buildah("from", "scratch").strip()
    buildah("add", "--quiet", container, folder, "/")
    buildah("config", *config, container)
    buildah("commit", "--quiet", "--rm", container, name)
    shutil.rmtree(folder)
