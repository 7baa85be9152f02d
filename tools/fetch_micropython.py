"""Prints the path of MicroPython's unix port, first installing it from conda-forge if it is not on the PATH."""

import shutil
import subprocess
import sys
from pathlib import Path

PREFIX = Path(__file__).resolve().parents[1] / ".micropython"
INSTALLERS = ("micromamba", "mamba", "conda")


def fetch_micropython() -> Path:
    """Raises LookupError, with the reason, if installation fails."""
    if found := shutil.which("micropython") or shutil.which("micropython", path=PREFIX / "bin"):
        return Path(found)
    create_conda_environment(PREFIX, "micropython>=1.24")
    return PREFIX / "bin" / "micropython"


def create_conda_environment(prefix: Path, *packages: str) -> None:
    installer = next(filter(None, map(shutil.which, INSTALLERS)), None)
    if not installer:
        raise LookupError(f"installing {packages[0]} needs one of {', '.join(INSTALLERS)} on the PATH")
    command = [installer, "create", "--yes", "--prefix", prefix, "--override-channels", "--channel", "conda-forge"]
    result = subprocess.run([*command, *packages], capture_output=True, text=True)
    if result.returncode:
        raise LookupError(f"{installer} could not install {packages[0]}: {(result.stdout + result.stderr)[-500:]}")


if __name__ == "__main__":
    try:
        print(fetch_micropython())
    except LookupError as error:
        sys.exit(str(error))
