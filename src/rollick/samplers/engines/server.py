"""A server as a child process that cannot outlive this one."""

import json
import os
import re
import resource
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from rollick.errors import InputError
from rollick.samplers.engines.engine import Engine, Setup

# Each of these would otherwise probe or report to outside addresses, or listen on every interface.
_LOCAL = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# The guard waits for the end of a pipe that only the trainer can write to, even after a kill -9. Then it kills the
# server's descendants, removes the scratch folder, and kills what else is in the process group, itself included.
# Python's resource tracker is spared until then, as it removes the others' shared memory. It ignores SIGTERM.
_GUARDED = """
scratch=$1; shift; exec 3<&0 </dev/null
spared() { [ $1 = $own ] || grep -q 'multiprocessing[.]resource_tracker' /proc/$1/cmdline; }
tree() { for pid in $(cat /proc/$1/task/*/children); do spared $pid || { echo $pid; tree $pid; }; done; }
(
    trap '' HUP INT TERM; read line <&3; read own rest </proc/self/stat
    kill -s KILL $$ $(tree $$); rm -rf "$scratch"; kill -s TERM 0; sleep 2; kill -s KILL 0
) >/dev/null 2>&1 &
exec "$@" 3<&-
"""
_LIST = """
import importlib.metadata as m, json
print(json.dumps([(d.metadata["Name"], d.version) for d in m.distributions() if d.metadata.get("Name")][::-1]))
"""
_PIPES: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


def _close_pipes() -> None:
    """A fork of the trainer, such as an agent's process pool, would keep every guard waiting."""
    for pipe in _PIPES:
        pipe.close()


os.register_at_fork(after_in_child=_close_pipes)


class Server:
    def __init__(self, engine: type[Engine], setup: Setup, python: str, log: Path, env: Mapping[str, str]) -> None:
        self.key, self._log = secrets.token_hex(24), log
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._scratch = scratch = Path(tempfile.mkdtemp(prefix="rollick-"))
        # This package alone, and none of those installed beside it, which the engine has its own versions of.
        (scratch / "path").mkdir()
        (scratch / "path" / "rollick").symlink_to(Path(__file__).parents[2])
        arguments, own = engine.command(setup, port, self.key, scratch)
        variables = {**os.environ, **_LOCAL, "PYTHONUNBUFFERED": "1", **env, **own}
        for name, first in (("PYTHONPATH", scratch / "path"), ("PATH", Path(python).parent)):
            variables[name] = os.pathsep.join(filter(None, [str(first), variables.get(name)]))
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            self._start = file.tell()
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _GUARDED, "guard", str(scratch), python, "-P", *arguments],
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                env=variables,
                start_new_session=True,
            )
        assert self._process.stdin
        _PIPES.add(self._process.stdin)
        self.pid = self._process.pid

    def ending(self) -> str | None:
        """How it ended, if it has."""
        if (code := self._process.poll()) is None:
            return None
        return signal.strsignal(-code) if code < 0 else f"exit status {code}"

    def last_words(self) -> str:
        """The end of the log, and the errors before it: every waiting request's traceback follows a crash's cause."""
        with self._log.open("rb") as file:
            file.seek(max(self._start, self._log.stat().st_size - 2**22))
            text = re.sub(r"\x1b\[[\d;]*m", "", file.read().decode(errors="replace")).replace(self.key, "...")
        lines = [line[:400] for line in text.splitlines()]
        end = "\n".join(lines[-40:])
        errors = dict.fromkeys(found[0] for line in lines if (found := re.search(r"\b\w+(Error|Exception): .*", line)))
        earlier = [f"Earlier in its log: {error}" for error in errors if error not in end]
        return "\n".join([f"The end of {self._log}:", end, *earlier[-5:]])

    def stop(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        try:
            self._process.wait(30)
        except subprocess.TimeoutExpired:  # Someone has killed the guard.
            os.killpg(self.pid, signal.SIGKILL)
        shutil.rmtree(self._scratch, ignore_errors=True)


def distributions(python: str) -> dict[str, str]:
    try:
        listing = subprocess.run([python, "-P", "-c", _LIST], capture_output=True, timeout=120, check=True)
        return {re.sub(r"[-_.]+", "-", name).lower(): version for name, version in json.loads(listing.stdout)}
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        cause = getattr(error, "strerror", None) or "it is not Python 3.11 or newer"
        raise InputError(f"rollout.python: cannot run {python}: {cause}. Give the engine's bin/python.") from None


def allow_connections() -> None:
    """Each request in flight takes a file descriptor, here and in the server, and the usual soft limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
