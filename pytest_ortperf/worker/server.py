"""The protocol: one JSON object a line each way. Also the parent that workers are forked from."""

from __future__ import annotations

import gc
import json
import os
import socket
import sys
import warnings
from typing import Any

from . import host


def main(parent: int, arguments: list[str]) -> None:
    host.die_with(parent)
    # Libraries print banners on stdout, so the protocol gets descriptors of its own.
    requests, replies = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    try:
        from . import commands
    except Exception as error:
        missing = getattr(error, "name", None) if isinstance(error, ModuleNotFoundError) else None
        os.read(requests, 1 << 16)
        reply = {"error": f"{type(error).__name__}: {error}", "missing": missing}
        os.write(replies, json.dumps(reply).encode() + b"\n")
        return
    # A collection would touch, and so copy, every page shared with the parent.
    gc.disable()
    _serve(commands.Commands, requests, replies, int(arguments[0]) if arguments else None)


def _serve(make_commands: Any, requests: int, replies: int, passage: int | None) -> None:
    with open(requests, "rb") as source, open(replies, "wb") as sink:

        def send(message: dict[str, Any]) -> None:
            sink.write(json.dumps(message).encode() + b"\n")
            sink.flush()

        commands = make_commands(lambda: send({"alive": True}))
        for line in source:
            request = json.loads(line)
            name = request.pop("do")
            reply: dict[str, Any]
            try:
                if name == "fork" and passage is not None:
                    reply = {"pid": _fork(make_commands, passage, [requests, replies])}
                elif name == "reap":
                    reply = {"code": os.waitstatus_to_exitcode(os.waitpid(request["pid"], 0)[1])}
                else:
                    reply = getattr(commands, name)(**request)
            except Exception as error:  # onnxruntime's exceptions share no narrower base
                reply = {"error": str(error).strip() or type(error).__name__, "system": isinstance(error, OSError)}
            send(reply)


def _fork(make_commands: Any, passage: int, inherited: list[int]) -> int:
    with socket.socket(fileno=os.dup(passage)) as channel:
        requests, replies, errors = socket.recv_fds(channel, 1, 3)[1]
    parent = os.getpid()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # OpenBLAS's threads; it handles forks
        pid = os.fork()
    if pid:
        for descriptor in (requests, replies, errors):
            os.close(descriptor)
        return pid
    try:
        host.die_with(parent)
        os.dup2(errors, 1)
        os.dup2(errors, 2)
        for descriptor in (*inherited, passage, errors):
            os.close(descriptor)
        _serve(make_commands, requests, replies, None)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)
