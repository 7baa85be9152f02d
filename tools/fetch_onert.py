"""Installs the onert wheel for the tests, in an environment of its own: it has no build after Python 3.12."""

import subprocess
import sys
from pathlib import Path

from fetch_micropython import create_conda_environment

PREFIX = Path(__file__).resolve().parents[1] / ".onert"


def fetch_onert() -> None:
    python = PREFIX / "bin" / "python"
    if not python.exists():
        create_conda_environment(PREFIX, "python=3.12", "pip")
    subprocess.run([python, "-I", "-m", "pip", "install", "--quiet", "onert==0.1.0", "numpy"], check=True)


if __name__ == "__main__":
    try:
        fetch_onert()
    except (LookupError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
