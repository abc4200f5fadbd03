"""Signals, idle connections and forks."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from inlay.runtime.server import lifetime
from tests.support.clients import HELLO, client_of, openai, post

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it needs signals and fork")
SLOW_SERVER = """
import sys, time
from inlay.cli import main
from inlay.runtime.server import lifetime
from inlay.tasklib.generation.sequence import TokenSequence

lifetime.SECONDS_TO_FINISH = 0.2
decode = TokenSequence.decode
TokenSequence.decode = lambda *given: (print("step", flush=True), time.sleep(0.5), decode(*given))[-1]
main()
"""


def test_sigterm_ends_answers_with_an_error_of_the_api(built):
    command = [sys.executable, "-c", SLOW_SERVER, "serve", built.output, "--port", "0", "--parallel", "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as server, ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        stack.callback(server.kill)
        port = int(server.stdout.readline().rpartition(":")[2].removesuffix("/v1\n"))
        asked = HELLO | {"max_tokens": 40, "logit_bias": {"97": 100}}
        whole = pool.submit(post, port, asked)
        assert server.stdout.readline() == "step\n"
        stream = client_of(port).chat.completions.create(**asked, stream=True)
        server.terminate()
        with pytest.raises(openai.APIError, match="the server is stopping"):
            list(stream)
        assert (whole.result()[0], whole.result()[1]["error"]["code"]) == (503, "server_stopping")
        assert (server.wait(30), "Traceback" in server.stderr.read()) == (0, False)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("sent", [b"", b"GET / HT", b"GET / HTTP/1.1\r\nhost: a\r\n\r\nGET / HT"])
def test_a_connection_that_sends_no_whole_request_is_closed(sent, monkeypatch):
    async def app(_scope, _receive, send):
        await asyncio.sleep(0.6)  # An answer may take longer than the headers may.
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    monkeypatch.setattr(lifetime, "SECONDS_FOR_HEADERS", 0.3)
    server = lifetime.Server(app, threads=1)
    server.config.timeout_keep_alive = 600
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname(), 20) as client,
    ):
        client.sendall(sent)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            assert client.makefile("rb").read().startswith(b"HTTP/1.1 204") == (b"host" in sent)
        finally:
            server.should_exit = True
            thread.join()


@pytest.mark.slow
def test_a_forked_child_is_told_to_open_its_own_session_and_can(built):
    program = """
        import json, os, sys, inlay

        session = inlay.Session(sys.argv[1])
        expected = "".join(session.generate("hi", max_tokens=4))
        unfinished = session.generate("hi")
        next(unfinished)
        if not (child := os.fork()):
            seen = []
            for use in (lambda: session.generate("hi"), lambda: list(unfinished)):
                try:
                    use()
                except inlay.InputError as error:
                    seen.append("forked" in error.cause)
            session.close()
            del session, unfinished
            with inlay.Session(sys.argv[1]) as own:
                print(json.dumps([*seen, "".join(own.generate("hi", max_tokens=4)) == expected]))
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert "".join(session.generate("hi", max_tokens=4)) == expected
    """
    command = [sys.executable, "-c", textwrap.dedent(program), built.output]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as parent:
        try:
            printed, _ = parent.communicate(timeout=90)
        except subprocess.TimeoutExpired:
            os.killpg(parent.pid, signal.SIGKILL)
            raise
    assert (parent.returncode, json.loads(printed)) == (0, [True] * 3)


@pytest.mark.slow
def test_ctrl_c_while_the_commands_are_imported():
    program = """
        import sys
        from inlay.cli import main

        def interrupt(event, details):
            if event == "import" and details[0] == "typer":
                raise KeyboardInterrupt

        sys.addaudithook(interrupt)
        main()
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(program), "targets"], capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")
