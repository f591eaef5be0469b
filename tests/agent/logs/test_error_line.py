"""Which line of a crash is its headline."""

import os
import signal
import sys

import pytest

from towpath.agent.logs.error_line import error_line

# In each output, the wanted line is marked with `> `.
OUTPUTS = {
    "chained exceptions": """
Traceback (most recent call last):
KeyError: 'MODEL'
During handling of the above exception, another exception occurred:
    raise ValueError("set MODEL") from error
> ValueError: set MODEL
ERROR:    Application startup failed. Exiting.""",
    "an exception that points to another": """
> (EngineCore pid=7) torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB
(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.""",
    "a stack below the error": """
node:internal/modules/cjs/loader:1080
  throw err;
> Error: Cannot find module '/srv/app.js'
    at Module._resolveFilename (node:internal/modules/cjs/loader:1077:15)
Node.js v18.19.0""",
    "a cause and its consequences": """
> gguf_init_from_file: failed to open GGUF file 'x.gguf' (No such file or directory)
srv    load_model: failed to load model, 'x.gguf'
main: exiting due to model loading error""",
    "usage": """
warning: cannot find a GPU
> error: invalid argument: --modle
to show complete usage, run with -h""",
    "no error at all": "starting\n> giving up\n\n",
}


@pytest.mark.parametrize("output", OUTPUTS.values(), ids=OUTPUTS)
def test_the_error_is_found(output):
    (wanted,) = [line[2:] for line in output.splitlines() if line.startswith("> ")]
    assert error_line(output.replace("\n> ", "\n")) == wanted


def test_colours_are_dropped_and_a_long_line_is_cut():
    assert error_line("\x1b[31mfatal\x1b[0m " + "x" * 999) == "fatal " + "x" * 294 + "…"


async def test_an_error_above_the_shown_output_is_found(bench):
    script = "import atexit; atexit.register(print, 'bye\\n' * 30); import no_such_module"
    bench.run([sys.executable, "-c", script])
    failure = (await bench.until(phase="backoff")).failure
    assert failure.error_line == "ModuleNotFoundError: No module named 'no_such_module'"
    assert "Error" not in failure.output


async def test_a_replica_that_was_killed_has_not_written_why(bench):
    os.kill((await bench.serve()).pid, signal.SIGKILL)
    failure = (await bench.until(phase="backoff")).failure
    assert (failure.error_line, "is listening" in failure.output) == ("", True)
