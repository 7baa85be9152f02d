"""Installs microtrain and its test tools into .venv, and runs the tests. Any arguments go to pytest."""

import os
import subprocess
import sys

from install import ROOT, SCRIPTS, install_project


def main() -> int:
    test = [SCRIPTS / "python", "-m", "pytest", "--numprocesses=auto", "--maxprocesses=4", "-ra", *sys.argv[1:]]
    # Programs that the tests start should use the checkout too, and share its compiled kernels.
    paths = {"PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    return install_project("test") or subprocess.call(test, cwd=ROOT, env=os.environ | paths)


if __name__ == "__main__":
    sys.exit(main())
