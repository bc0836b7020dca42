"""The process of a run that `rollick.train` starts. It leaves its error beside its config, for the caller to raise."""

import os
import pickle
import signal
import sys
import threading
from pathlib import Path

from rollick.cli.commands import run_training
from rollick.config.load import load_config
from rollick.errors import InputError, RollickError, RunError, Stopped
from rollick.report.console import Console


def _stop_with_the_caller() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_the_caller, daemon=True).start()
    try:
        run_training(load_config(Path(sys.argv[1])), Console())
    except (RollickError, KeyboardInterrupt) as error:
        is_stop = isinstance(error, Stopped | KeyboardInterrupt)
        kind = KeyboardInterrupt if is_stop else InputError if isinstance(error, InputError) else RunError
        Path(sys.argv[1]).with_name("error").write_bytes(pickle.dumps((kind, str(error))))
