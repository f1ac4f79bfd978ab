"""Whatever a user has put in a name, a record stays one record."""

import json
import subprocess
import sys

HOSTILE = "x\n2026-01-01 00:00:00,000 ERROR forged\x1b[2J %s \u2028"
PROGRAM = """
import logging, sys
from rollpool.common import logs
logs.configure(sys.argv[1], "agent")
try:
    raise ValueError(sys.argv[2])
except ValueError:
    logging.exception("job %s", sys.argv[2], extra=logs.fields(job_id=sys.argv[2], replica_id=""))
"""


def written(log_format):
    command = [sys.executable, "-c", PROGRAM, log_format, HOSTILE]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr


def test_json_is_one_line_with_the_text_unchanged():
    (line,) = written("json").splitlines()
    entry = json.loads(line)
    assert (entry["message"], entry["job_id"]) == (f"job {HOSTILE}", HOSTILE)
    assert "ValueError" in entry["exception"] and "replica_id" not in entry


def test_text_spells_out_control_characters_and_indents_a_traceback():
    first, *others = written("text").splitlines()
    assert first.endswith(f"job_id={HOSTILE!r}")
    assert others and all(line.startswith("    ") for line in others)
    assert all(line.isprintable() for line in (first, *others))
