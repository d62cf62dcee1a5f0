"""Waits for a server that a test has started."""

import contextlib
import json
import time
import urllib.request

#: Opens a URL on the loopback address, whatever proxy the environment names.
fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def wait_until_it_answers(process, url, log):
    """Return once a request for `url` succeeds. If the process ends first, raise an error that shows its `log`."""
    for _ in _while_starting(process, log):
        with contextlib.suppress(OSError), fetch(url, timeout=5):
            return


def wait_for_jupyter(process, runtime, log):
    """Give a Jupyter server's own description of itself, from its `runtime` folder, once it answers.

    Jupyter writes that file and prints its address before it listens there.
    """
    for _ in _while_starting(process, log):
        for file in runtime.glob("jpserver-*.json"):
            with contextlib.suppress(json.JSONDecodeError):
                info = json.loads(file.read_text())
                wait_until_it_answers(process, f"{info['url']}api", log)
                return info


def _while_starting(process, log):
    deadline = time.monotonic() + 180
    while process.poll() is None and time.monotonic() < deadline:
        yield
        time.sleep(0.1)
    raise RuntimeError(f"The server did not start:\n{log.read_text()}")
