"""Run `inlay` as a user does, in a process of its own."""

import json
import subprocess
import sys

INLAY = (sys.executable, "-m", "inlay")


def cli(*arguments, **options):
    done = subprocess.run([*INLAY, *map(str, arguments)], capture_output=True, **options)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()  # text mode would change a model's "\r"
    return done


def cli_json(*arguments, status=0):
    done = cli(*arguments, "--json")
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)
