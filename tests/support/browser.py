"""A headless browser that can look up no name, and so calls no other host."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from framequeue.local.programs import conda_program
from tests.support.servers import CACHE


@contextmanager
def open_browser():
    """Chromium from PATH, or else Firefox from conda-forge, which has no Chromium."""
    kind, options = ("chromium", _chromium()) if shutil.which("chromium") else ("firefox", _firefox())
    with sync_playwright() as playwright, playwright[kind].launch(**options) as browser:
        yield browser


def _chromium():
    quiet = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]
    quiet.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    return {"executable_path": shutil.which("chromium"), "args": quiet}


def _firefox():
    # The package leaves these libraries to the system, and a server has neither. GTK brings fonts too.
    gtk = conda_program("gtk3", "3.24.52", "gtk-launch", CACHE).parents[1]
    alsa = conda_program("alsa-lib", "1.2.16.1", "aserver", CACHE).parents[1]
    return {
        "channel": "moz-firefox",  # Mozilla's own build, driven through WebDriver BiDi.
        "executable_path": conda_program("firefox", "157.0", "firefox", CACHE),
        "env": os.environ | {"LD_LIBRARY_PATH": f"{gtk / 'lib'}:{alsa / 'lib'}"},
        # It ignores a context's `color_scheme`, so the whole system is dark.
        "firefox_user_prefs": {"network.dns.disabled": True, "network.proxy.type": 0, "ui.systemUsesDarkTheme": 1},
    }
