"""As much of Playwright's interface as the tests use, for an installed Firefox.

Playwright needs its own build of Firefox. This speaks Marionette, the WebDriver protocol that every Firefox has.
"""

import base64
import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

KEYS = {"Enter": "\ue006", "Shift": "\ue008", "Control": "\ue009", "Escape": "\ue00c", "Space": " "}
KEYS |= {"ArrowLeft": "\ue012", "ArrowUp": "\ue013", "ArrowRight": "\ue014", "ArrowDown": "\ue015"}


def wait_for(condition):
    """The first true value, within a minute."""
    for _ in range(1200):
        if value := condition():
            return value
        time.sleep(0.05)
    raise TimeoutError(condition)


class Firefox:
    def __init__(self, program, folder):
        self.downloads, self.log = folder / "downloads", folder / "log"
        self.downloads.mkdir()
        preferences = {
            "marionette.port": 0,
            "browser.download.folderList": 2,
            "browser.download.dir": str(self.downloads),
            "browser.download.alwaysOpenPanel": False,
            "dom.ipc.processPrelaunch.enabled": False,
            "ui.useOverlayScrollbars": 1,
            # As for users, each file has its own storage.
            "security.fileuri.strict_origin_policy": True,
        }
        lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in preferences.items())
        (folder / "user.js").write_text("".join(lines))
        # The size of a phone and the dark theme can be set only from the browser's own window.
        flags = ["--headless", "--marionette", "--remote-allow-system-access", "--no-remote", "--profile", folder]
        with self.log.open("w") as log:
            self.process = subprocess.Popen([program, *flags], stdout=log, stderr=log)
        try:
            port = folder / "MarionetteActivePort"
            number = int(wait_for(lambda: port.exists() and port.read_text().strip()))
            with socket.create_connection(("127.0.0.1", number), timeout=120) as connection:
                self.stream = connection.makefile("rwb")
            self.receive()
            self.send("WebDriver:NewSession")
            self.first = self.window = self.send("WebDriver:GetWindowHandle")
            self.send("WebDriver:SetWindowRect", width=1400, height=1000)
        except BaseException:
            self.process.kill()
            raise

    def receive(self):
        size = b"".join(iter(lambda: self.stream.read(1) or b":", b":"))
        return json.loads(self.stream.read(int(size)))

    def send(self, command, **parameters):
        message = json.dumps([0, 0, command, parameters]).encode()
        self.stream.write(b"%d:%s" % (len(message), message))
        self.stream.flush()
        *_, error, result = self.receive()
        if error:
            raise RuntimeError(f"{command}: {error['message']}")
        return result.get("value", result) if isinstance(result, dict) else result

    def switch(self, window):
        if window != self.window:
            self.send("WebDriver:SwitchToWindow", handle=window)
            self.window = window

    def in_window(self, script):
        self.send("Marionette:SetContext", value="chrome")
        self.send("WebDriver:ExecuteScript", script=script, args=[])
        self.send("Marionette:SetContext", value="content")

    @contextmanager
    def tabs(self, problems):
        """A source of tabs, which are closed afterwards. Their scripts' errors are added to ``problems``."""
        start = self.log.stat().st_size
        yield SimpleNamespace(new_page=lambda: Tab(self))
        for window in set(self.send("WebDriver:GetWindowHandles")) - {self.first}:
            self.switch(window)
            self.send("WebDriver:CloseWindow")
        self.switch(self.first)
        lines = self.log.read_bytes()[start:].decode(errors="replace").splitlines()
        problems += [line for line in lines if line.startswith("JavaScript error: file:")]

    def close(self):
        self.process.terminate()
        self.process.wait()


class Tab:
    def __init__(self, browser):
        self.browser, self.context = browser, SimpleNamespace(new_page=lambda: Tab(browser))
        self.window = browser.send("WebDriver:NewWindow", type="tab")["handle"]
        self.keyboard = SimpleNamespace(press=self.press, down=lambda key: self.act(keys=[("keyDown", key)]))
        self.set_viewport_size({"width": 1280, "height": 720})
        self.emulate_media(color_scheme="light")

    def __getattr__(self, name):
        """``tab.click(selector)`` is ``tab.locator(selector).click()``, and so on."""
        action = getattr(Locator, name)
        return lambda selector, *values, **options: action(self.locator(selector).first, *values, **options)

    def send(self, command, **parameters):
        self.browser.switch(self.window)
        return self.browser.send(f"WebDriver:{command}", **parameters)

    def goto(self, url):
        self.send("Navigate", url=url)

    def reload(self):
        self.send("Refresh")

    def go_back(self):
        self.send("Back")

    def evaluate(self, source, *values):
        script = f"const value = ({source}); return typeof value === 'function' ? value(...arguments) : value;"
        return self.send("ExecuteScript", script=script, args=values)

    def locator(self, selector):
        return Locator(self, [selector])

    def set_viewport_size(self, size):
        self.browser.switch(self.window)
        style = ";".join(f"{end}-{side}: {pixels}px" for side, pixels in size.items() for end in ("min", "max"))
        self.browser.in_window(f"gBrowser.selectedBrowser.style.cssText = '{style}'")
        wait_for(lambda: self.evaluate("[innerWidth, innerHeight]") == [size["width"], size["height"]])

    def emulate_media(self, color_scheme):
        self.browser.switch(self.window)
        self.browser.in_window(
            f"gBrowser.selectedBrowser.browsingContext.prefersColorSchemeOverride = '{color_scheme}'"
        )
        wait_for(lambda: self.evaluate(f"matchMedia('(prefers-color-scheme: {color_scheme})').matches"))

    def screenshot(self, path):
        Path(path).write_bytes(base64.b64decode(self.send("TakeScreenshot", full=False, scroll=False)))

    def act(self, keys=(), pointer=()):
        strokes = [{"type": kind, "value": KEYS.get(key, key)} for kind, key in keys]
        sources = [
            {"type": "key", "id": "keys", "actions": strokes},
            {"type": "pointer", "id": "mouse", "actions": pointer},
        ]
        self.send("PerformActions", actions=sources)

    def press(self, chord):
        keys = chord.split("+")
        self.act(keys=[*(("keyDown", key) for key in keys), *(("keyUp", key) for key in reversed(keys))])

    @contextmanager
    def expect_download(self):
        started, folder = SimpleNamespace(), self.browser.downloads
        yield started
        (path,) = wait_for(lambda: [path for path in folder.glob("*.csv") if path.stat().st_size])
        started.value = SimpleNamespace(suggested_filename=path.name, save_as=lambda target: shutil.move(path, target))


class Locator:
    """Each of the ``steps`` is a selector, perhaps with ``:visible``, or a position among the matches so far."""

    def __init__(self, tab, steps):
        self.tab, self.steps = tab, steps

    first = property(lambda self: self.nth(0))
    last = property(lambda self: self.nth(-1))

    def nth(self, position):
        return Locator(self.tab, [*self.steps, position])

    def locator(self, selector):
        return Locator(self.tab, [*self.steps, selector])

    def each(self, function):
        script = """steps => steps.reduce((found, step) => typeof step === "number" ? found.slice(step).slice(0, 1)
          : step.split(/(?<=:visible) /).reduce((found, part) => found
            .flatMap(outer => [...outer.querySelectorAll(part.replace(":visible", ""))])
            .filter(inner => !part.endsWith(":visible") || inner.checkVisibility()), found), [document])"""
        return self.tab.evaluate(f"steps => Promise.all(({script})(steps).map({function}))", self.steps)

    def evaluate(self, function):
        (value,) = self.each(function)
        return value

    def count(self):
        return len(self.each("() => 0"))

    def all(self):
        return list(map(self.nth, range(self.count())))

    def all_inner_texts(self):
        return self.each("part => part.innerText")

    def all_text_contents(self):
        return self.each("part => part.textContent")

    def inner_text(self):
        return self.evaluate("part => part.innerText")

    def inner_html(self):
        return self.evaluate("part => part.innerHTML")

    def input_value(self):
        return self.evaluate("part => part.value")

    def is_visible(self):
        return any(self.each("part => part.checkVisibility()"))

    def is_hidden(self):
        return not self.is_visible()

    def bounding_box(self):
        return self.evaluate("part => part.getBoundingClientRect().toJSON()")

    def select_option(self, value):
        self.tab.send(
            "ElementClick", id=next(iter(self.locator(f"[value='{value}']").evaluate("part => part").values()))
        )

    def click(self, modifiers=(), click_count=1):
        assert self.evaluate("part => part.checkVisibility() && !part.disabled"), self.steps
        element = self.evaluate("part => (part.scrollIntoView({block: 'nearest'}), part)")
        clicks = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")] * click_count
        if modifiers:
            self.tab.act(keys=[("keyDown", key) for key in modifiers])
        self.tab.act(pointer=[{"type": "pointerMove", "origin": element, "x": 0, "y": 0, "duration": 0}, *clicks])
        self.tab.send("ReleaseActions")

    check = click

    def dblclick(self):
        self.click(click_count=2)
