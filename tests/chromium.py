"""Finds Chromium for the viewer's tests and benchmark. Run as a script, it installs one if there is none."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")


def find(playwright):
    candidates = [os.environ.get("CHROMIUM"), playwright.chromium.executable_path, *map(shutil.which, NAMES)]
    return next((path for path in candidates if path and Path(path).is_file()), None)


def install():
    ways = [[[sys.executable, "-m", "playwright", "install", "chromium"]]]
    if shutil.which("apt-get") and os.geteuid() == 0:
        packages = ["--no-install-recommends", "chromium", "fonts-dejavu-core"]
        ways.insert(0, [["apt-get", "update", "-qq"], ["apt-get", "install", "-qqy", *packages]])
    environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    return any(
        all(subprocess.run(step, env=environment, stdout=subprocess.DEVNULL).returncode == 0 for step in way)
        for way in ways
    )


if __name__ == "__main__":
    with sync_playwright() as running:
        if not find(running) and not install():
            print("Chromium could not be installed; set CHROMIUM to the path of one", file=sys.stderr)
