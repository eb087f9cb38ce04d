"""An app and helpers for tests of the processes that `stampbus consume` starts."""

import json
import textwrap
import urllib.error
import urllib.request
from contextlib import suppress

import psutil

from stampbus.transports import Outgoing

CONSUME = ("consume", "async", "--app", "shop:app")

_APP_SOURCE = """\
import asyncio, os, signal, subprocess, sys, time
from dataclasses import dataclass
from stampbus import *

app = App()
is_first_process = not os.path.exists("starts")

@dataclass
class Order:
    number: int

def record(name, value):
    with open(name, "a") as file:
        print(value, file=file)

def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)

record("starts", os.getpid())
"""


def write_app(project, source):
    """Write `shop.py`, with `source` after the common definitions."""
    (project.directory / "shop.py").write_text(_APP_SOURCE + textwrap.dedent(source))


def replace_in_config(project, old, new):
    path = project.directory / "stampbus.yaml"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def send_orders(project, numbers, transport="async", **header):
    """Send one Order for each of `numbers`, with the extra keys `header` in its wire header."""
    encoded_header = json.dumps({"v": 1, "type": "shop.Order", **header})
    payloads = [f'{encoded_header}\n{{"number":{number}}}'.encode() for number in numbers]
    project.app.reloader.endpoints[transport].send(list(map(Outgoing, payloads)))


def read_integers(project, name):
    return list(map(int, project.read_lines(name)))


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def fetch_path(port, path):
    """Return the status code and the body, or (None, "") if nothing listens on `port`."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}{path}", timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, ""
    except OSError:
        return None, ""


def fetch_status(port):
    return json.loads(fetch_path(port, "/status")[1] or "{}")


def fetch_metric(port, name):
    """Return the sum of the samples `name` over all label values."""
    lines = fetch_path(port, "/metrics")[1].splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name + "{"))
