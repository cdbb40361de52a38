"""Points other processes, or this one, at a mock Hub on loopback."""

from contextlib import contextmanager

import pytest
from huggingface_hub import constants, get_session

from tools.rigs.mock_hub import REPO as REPO
from tools.rigs.mock_hub import MockHub

REVISION, NEXT_REVISION = "a" * 40, "b" * 40


@contextmanager
def hub(folder, home, history=None, **faults):
    """Gives the environment for another process, and the Hub's counters."""
    with MockHub(history or {REVISION: folder}, **faults).serving() as mock:
        yield mock.environment(home), mock.counts


@contextmanager
def hub_here(folder, home, **faults):
    """Gives the `MockHub`, which this process and its children use."""
    with MockHub({REVISION: folder}, **faults).serving() as mock, pytest.MonkeyPatch.context() as patch:
        for name, value in mock.environment(home).items():
            patch.setenv(name, value)
        settings = {  # the client read these from the environment when it was imported
            "ENDPOINT": mock.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": mock.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        hooks = get_session().event_hooks
        patch.setitem(hooks, "request", [_stay_on_loopback, *hooks["request"]])
        yield mock


def _stay_on_loopback(request):
    if request.url.host != "127.0.0.1":
        pytest.fail(f"a test asked for {request.url}")
