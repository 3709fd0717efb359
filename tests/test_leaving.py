"""The command's quick exit loses nothing that a plain one keeps."""

import subprocess
import sys
from pathlib import Path

import pytest

UNTIDY = """
import atexit, pathlib, tempfile, threading, time

log = open("log.txt", "w")
log.write("never closed")
scratch = tempfile.TemporaryDirectory(dir=".")
atexit.register(pathlib.Path("handler.txt").write_text, "ran")
threading.Thread(target=lambda: (time.sleep(0.3), pathlib.Path("thread.txt").touch())).start()
print("unflushed", end="")
"""


def leave_after(code, folder, **streams):
    (folder / "own.py").write_text(code)
    script = "import bicam.cli as cli; cli.exit_after(lambda: __import__('own') and 3)"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run([sys.executable, "-B", "-c", script], cwd=folder, text=True, **streams)


def test_files_threads_and_handlers_finish(tmp_path):
    done = leave_after(UNTIDY, tmp_path)
    assert (done.returncode, done.stdout) == (3, "unflushed")
    left = {path.name: path.read_text() for path in tmp_path.iterdir() if path.name != "own.py"}
    assert left == {"log.txt": "never closed", "handler.txt": "ran", "thread.txt": ""}


def test_objects_are_not_taken_apart(tmp_path):
    code = "import os\nclass Slow:\n def __del__(self, say=os.write): say(1, b'x')\nkept = Slow()"
    assert leave_after(code, tmp_path).stdout == ""


def test_a_crash_keeps_its_traceback(tmp_path):
    done = leave_after("1 / 0", tmp_path)
    assert done.returncode == 1
    assert "ZeroDivisionError" in done.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_output_that_cannot_be_written_is_reported(tmp_path):
    with open("/dev/full", "w") as full:
        done = leave_after("print('lost')", tmp_path, stdout=full)
    assert done.returncode != 0
    assert "No space left" in done.stderr
