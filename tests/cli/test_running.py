"""The record of this user's running servers."""

import signal
import socket

import pytest

from exaone_mlx import ExaoneError
from exaone_mlx.cli.running import running_servers
from tools.rigs.servers import serving, wait_for


@pytest.fixture
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "exaone-mlx/servers"


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_record_is_private_and_ends_with_its_server(records, tiny_folder, tmp_path, ending):
    (tmp_path / "link").symlink_to(tiny_folder)
    flags = ["--model", tmp_path / "link", "--kv-bits", 8, "--kernels", "auto", "--api-key", "secret"]
    with serving(*flags) as started:
        (server,) = wait_for(running_servers)
        assert (server.url, server.pid) == (started.url, started.process.pid)
        assert server.setup == {"model": str(tiny_folder.resolve()), "kv_bits": 8}
        assert server.call("/status")["needs_key"]
        (file,) = records.iterdir()
        assert not (file.stat().st_mode | records.stat().st_mode) & 0o077
        assert "secret" not in file.read_text() and server.key not in repr(server) + started.log.read_text()
        started.process.send_signal(ending)
        started.process.wait()

    with socket.create_server(("127.0.0.1", started.port)) as successor:
        with pytest.raises(ExaoneError, match="has stopped"):
            server.call("/v1/completions", {"prompt": "private"})
        with successor.accept()[0] as connection:
            assert connection.recv(100) == b""
    assert not running_servers() and not list(records.iterdir())


def test_a_server_runs_without_a_folder_for_its_record(records):
    records.parent.mkdir()
    records.touch()
    with serving() as server:
        assert server.call("/health")[0] == 200 and not running_servers()
        assert "only with --url" in server.log.read_text()
