"""Drives Firefox through Marionette, which is built into it. Playwright can drive only its own patched Firefox."""

import contextlib
import json
import socket
import subprocess
import time
from pathlib import Path

ELEMENT = "element-6066-11e4-a52e-4f735466cecf"
ENTER, BACKSPACE = "\ue007", "\ue003"
_PATIENCE = 120


class Firefox:
    def __init__(self, stream):
        self._stream = stream
        self._receive()
        self.call("NewSession", capabilities={})
        self.call("SetWindowRect", width=1366, height=800)

    def call(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert error is None, error
        return result.get("value") if isinstance(result, dict) else result

    def _receive(self):
        length = b"".join(iter(lambda: self._stream.read(1) or b":", b":"))
        return json.loads(self._stream.read(int(length)))

    def open(self, path):
        self.call("Navigate", url=Path(path).resolve().as_uri())
        wait_for(lambda: self.texts("body[data-ready]"))

    def evaluate(self, expression, *arguments):
        return self.call("ExecuteScript", script=f"return {expression}", args=arguments)

    def texts(self, selector):
        return self.evaluate("[...document.querySelectorAll(arguments[0])].map((each) => each.textContent)", selector)

    def click(self, selector):
        self.call("ElementClick", id=self._element(selector))

    def type(self, selector, text):
        self.call("ElementSendKeys", id=self._element(selector), text=text)

    def press(self, key):
        strokes = [{"type": kind, "value": key} for kind in ("keyDown", "keyUp")]
        self.call("PerformActions", actions=[{"type": "key", "id": "keys", "actions": strokes}])

    def _element(self, selector):
        return self.call("FindElement", using="css selector", value=selector)[ELEMENT]


def wait_for(condition):
    deadline = time.monotonic() + _PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "Firefox did not get there"
        time.sleep(0.1)
    return result


@contextlib.contextmanager
def launched(program, folder):
    """`folder` becomes its profile, and gets its downloads."""
    preferences = {
        "marionette.port": 0,
        "browser.download.folderList": 2,
        "browser.download.dir": str(folder),
        "browser.download.alwaysOpenPanel": False,
        # It keeps to this machine.
        "network.dns.disabled": True,
        "dom.ipc.processPrelaunch.enabled": False,
    }
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});" for name, value in preferences.items()]
    (folder / "user.js").write_text("\n".join(lines))
    command = [program, "--headless", "--marionette", "--no-remote", "--profile", folder]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        port_file = folder / "MarionetteActivePort"
        port = int(wait_for(lambda: port_file.exists() and port_file.read_text()))
        with (
            socket.create_connection(("127.0.0.1", port), _PATIENCE) as connection,
            connection.makefile("rwb") as stream,
        ):
            yield Firefox(stream)
    finally:
        process.kill()
        process.wait()
