"""Fixtures for outside data, and which tests are slow. Without the data a test skips; in CI it fails."""

import gc
import os
import warnings
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

SHARED = Path(__file__).resolve().parents[2] / "shared"
MODELS = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}
# A test is slow if it needs one of these or calls `check_pass`. Mark any other whose cases take over 2 s together.
SLOW_FIXTURES = {"browser", "onnx_suite", *MODELS}

# The tests already fill every core, and idle BLAS threads spin. NumPy reads this when it is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of all loaded modules, so its examples would follow the order of the tests.
if hasattr(providers, "_get_local_constants"):
    providers._get_local_constants = lambda: providers._local_constants


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames) or "check_pass" in item.function.__code__.co_names:
            item.add_marker("slow")


def pytest_collection_finish():
    """The modules and the tests last until the end, so the garbage collector need not visit them again."""
    gc.freeze()


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def download(name):
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(*MODELS[name]))
    except Exception as error:
        missing(f"cannot download {MODELS[name][0]}: {error}")


@pytest.fixture(scope="session")
def minilm():
    return download("minilm")


@pytest.fixture(scope="session")
def piper():
    return download("piper")


@pytest.fixture(scope="session")
def kokoro():
    return download("kokoro")


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "real").is_dir():
        missing("the folder `shared`, with files that GE wrote, is not beside the checkout")
    return SHARED


@pytest.fixture(scope="session")
def real(shared):
    return shared / "real"


@pytest.fixture(scope="session")
def onnx_suite():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if case.model is not None]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the command in this process, in an empty folder."""
    from gerewrite.cli.main import main
    from helpers import Outcome

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return run
