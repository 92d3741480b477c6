"""The main loop of a model's worker: it reads a request, has commands.py answer it, and writes the reply.

A worker that was given a fork socket is a parent. It loads no model, and forks a fresh worker for each `Fork`
request, which saves each of those the import of numpy and onnxruntime.
"""

from __future__ import annotations

import gc
import os
import socket
import sys
import warnings
from typing import Any, Callable

from . import host, messages

MakeCommands = Callable[[Callable[[], None]], Any]
"""Given a way to send a heartbeat, makes the object whose `handle` answers requests."""


def main(parent: int, arguments: list[str]) -> None:
    host.die_with(parent)
    requests, replies = host.take_pipes()
    try:
        from . import commands
    except Exception as error:
        # The failure is the reply to the first request.
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        os.read(requests, 1 << 16)
        os.write(replies, messages.encoded(messages.Failure(f"{type(error).__name__}: {error}", missing)))
        return

    # A collection would touch, and so copy, every page shared with the parent.
    gc.disable()
    fork_socket = int(arguments[0]) if arguments else None
    _serve(commands.Commands, requests, replies, fork_socket)


def _serve(make_commands: MakeCommands, requests: int, replies: int, fork_socket: int | None) -> None:
    with open(requests, "rb") as source, open(replies, "wb") as sink:

        def send(message: object) -> None:
            sink.write(messages.encoded(message))
            sink.flush()

        commands = make_commands(lambda: send(messages.Alive()))
        for line in source:
            request = messages.decoded_request(line)
            reply: object
            try:
                if isinstance(request, messages.Fork) and fork_socket is not None:
                    reply = messages.Forked(_fork(make_commands, fork_socket, [requests, replies]))
                elif isinstance(request, messages.Reap):
                    _, status = os.waitpid(request.pid, 0)
                    reply = messages.Exited(os.waitstatus_to_exitcode(status))
                else:
                    reply = commands.handle(request)
            except Exception as error:  # onnxruntime's exceptions share no narrower base
                text = str(error).strip() or type(error).__name__
                reply = messages.Failure(text, is_os_error=isinstance(error, OSError))
            send(reply)


def _fork(make_commands: MakeCommands, fork_socket: int, inherited: list[int]) -> int:
    """Returns the child's pid. The child serves the pipes that came over the socket, and never returns."""
    with socket.socket(fileno=os.dup(fork_socket)) as channel:
        requests, replies, errors = socket.recv_fds(channel, 1, 3)[1]

    parent = os.getpid()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about OpenBLAS's threads, which survive a fork
        pid = os.fork()
    if pid:
        for descriptor in (requests, replies, errors):
            os.close(descriptor)
        return pid

    try:
        host.die_with(parent)
        os.dup2(errors, 1)
        os.dup2(errors, 2)
        for descriptor in (*inherited, fork_socket, errors):
            os.close(descriptor)
        _serve(make_commands, requests, replies, None)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)
