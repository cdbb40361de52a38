"""Install the package from a wheel and from a git URL, and run it away from the checkout."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:

        def run(*command: str | Path) -> str:
            return subprocess.check_output(command, cwd=scratch, stdin=subprocess.DEVNULL, text=True)

        run(sys.executable, "-m", "venv", "env")
        run("env/bin/pip", "wheel", "--quiet", "--no-deps", ROOT)
        for source in (next(Path(scratch).glob("*.whl")), f"git+{ROOT.as_uri()}"):
            run("env/bin/pip", "install", "--quiet", source)
            generate = ("env", "XDG_CONFIG_HOME=/dev/null", "env/bin/exaone-mlx", "generate")  # no saved settings
            answer = run(*generate, "--temp", "0", "-p", "Which one is bigger, 3.9 vs 3.12?")
            if answer != "3.9 is bigger than 3.12.\n":
                sys.exit(f"installed from {source}, it answered {answer!r}")
            page = "from exaone_mlx.server import page_files; page_files.load()['/page/main.js']"
            run("env/bin/python", "-c", page)
            run("env/bin/pip", "uninstall", "--quiet", "--yes", "exaone-mlx")
            print(f"installs and runs from {source}")


if __name__ == "__main__":
    main()
