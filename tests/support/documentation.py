"""Runs the manual's examples. The unix port and a directory substitute for the board."""

import re
import shlex
import shutil
from pathlib import Path

from support import command, programs

SENSOR = """
class ADC:
    def __init__(self, pin):
        self.count = -1

    def read_u16(self):
        self.count += 1
        gesture, moment = min(self.count // 160, 2), self.count % 32
        return (50000 if moment // 11 == gesture else 5000) + self.count * 7919 % 4000
"""


def run_mpremote(action, *arguments):
    board = Path("board")
    board.mkdir(exist_ok=True)
    (board / "machine.py").write_text(SENSOR)
    (board / "time.py").write_text("def sleep(seconds): pass")
    if action == "run":
        return programs.run_program(programs.require_micropython(), "-c", Path(arguments[0]).read_text(), cwd=board)
    if arguments[0] == "-r":
        return str(shutil.copytree(arguments[1], board / Path(arguments[1]).name))
    if arguments[1] == ":":
        return str(shutil.copy(arguments[0], board))
    return str(shutil.copy(board / arguments[0].removeprefix(":"), arguments[1]))


def run_line(program, *arguments):
    if program == "microtrain":
        outcome = command.run_command(*arguments)
        assert outcome.status == 0, outcome.stderr
        return outcome.stdout
    return (
        run_mpremote(*arguments)
        if program == "mpremote"
        else programs.run_program(programs.require_program(program), *arguments)
    )


def run_examples(text):
    """Runs a page's code blocks in order, in one namespace, and returns what its commands printed."""
    blocks = re.findall(r"^```(python|sh|c)\n(.*?)^```", text, re.M | re.S)
    assert blocks
    namespace, printed = {}, []
    for language, code in blocks:
        if file_name := re.match(r"# (\w+\.py)\n", code):
            Path(file_name[1]).write_text(code)
        elif language == "python":
            exec(code, namespace)
        elif language == "c":
            Path("main.c").write_text(code)
            run_line("cc", "-Ifirmware", *programs.WARNING_FLAGS, "main.c", "firmware/digits.c")
            run_line("./a.out")
        else:
            lines = code.replace("\\\n", " ").splitlines()
            printed += [run_line(*shlex.split(line, comments=True)) for line in lines]
    return "".join(printed)
