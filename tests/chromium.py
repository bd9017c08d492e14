"""Finds Chromium for the viewer's tests and benchmark. Run as a script, it installs it and rsvg-convert if need be."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

# The headless shell comes first: the full browser spends a second on its own windows for each page.
NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome", "google-chrome-stable")


def find(playwright):
    shell, *others = map(shutil.which, NAMES)
    candidates = [os.environ.get("CHROMIUM"), shell, playwright.chromium.executable_path, *others]
    return next((path for path in candidates if path and Path(path).is_file()), None)


def succeeds(*command):
    environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
    return subprocess.run(command, env=environment, stdout=subprocess.DEVNULL).returncode == 0


def install_from_debian(*packages):
    if not shutil.which("apt-get") or os.geteuid() != 0:
        return False
    installing = ("apt-get", "install", "-qqy", "--no-install-recommends", *packages)
    return succeeds("apt-get", "update", "-qq") and succeeds(*installing)


def install():
    from_playwright = (sys.executable, "-m", "playwright", "install", "chromium")
    return install_from_debian("chromium-headless-shell", "fonts-dejavu-core") or succeeds(*from_playwright)


if __name__ == "__main__":
    with sync_playwright() as running:
        if not find(running) and not install():
            print("Chromium could not be installed; set CHROMIUM to the path of one", file=sys.stderr)
    if not shutil.which("rsvg-convert") and not install_from_debian("librsvg2-bin"):
        print("rsvg-convert could not be installed, so exported SVGs are not drawn with it", file=sys.stderr)
