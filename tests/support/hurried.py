"""The command line, for tests that would otherwise wait seconds for a server's next sign of life."""

from unittest import mock

from exaone_mlx.cli.main import main

if __name__ == "__main__":
    with (
        mock.patch("exaone_mlx.server.service.KEEP_ALIVE_SECONDS", 0.2),
        mock.patch("exaone_mlx.server.monitoring.PROGRESS_SECONDS", 0.2),
    ):
        main()
