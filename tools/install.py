"""Installs microtrain into .venv. Arguments name extras, such as `native` or `test`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"
SCRIPTS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
PREFERRED_VERSION = (ROOT / ".python-version").read_text().strip()  # the newest that has a wheel of every library


def get_version(interpreter: str | None) -> str | None:
    """None for an interpreter that is absent, or is a version manager's shim for an uninstalled version."""
    if interpreter is None:
        return None
    command = [interpreter, "-c", "import sysconfig; print(sysconfig.get_python_version())"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None


def install_project(*extras: str) -> int:
    """Returns the exit status."""
    interpreter = shutil.which(f"python{PREFERRED_VERSION}")
    if interpreter is None or get_version(interpreter) is None:
        interpreter = sys.executable
        print(f"python{PREFERRED_VERSION} is not on the PATH: CleverCSV may need a C compiler, and LiteRT's tests skip")
    version = get_version(interpreter)
    print(f"Installing into {ENVIRONMENT}, with Python {version}", flush=True)
    if get_version(shutil.which("python", path=SCRIPTS)) != version:
        subprocess.run([interpreter, "-m", "venv", "--clear", ENVIRONMENT], cwd=ROOT, check=True)
    requirement = f".[{','.join(extras)}]" if extras else "."
    pip = [SCRIPTS / "python", "-m", "pip", "--disable-pip-version-check"]
    return subprocess.call([*pip, "install", "--quiet", requirement], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(install_project(*sys.argv[1:]))
