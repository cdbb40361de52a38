"""The manual's Python examples run as written."""

import re

from tests.support.processes import run
from tests.support.questions import ANSWER
from tools.rigs.servers import ROOT, serving


def example(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def test_readme():
    assert run("-c", example("README.md")).stdout == f"{ANSWER}\n"


def test_tool_loop():
    assert run("-c", example("docs/python.md")).stdout == "I rolled 7 and 12. The sum is 19."


def test_sdk_set_up():
    with serving("--temp", 0) as server:
        assert run("-c", example("docs/clients.md").replace("8080", str(server.port))).stdout == f"{ANSWER}\n" * 3
