"""The program that each local rank runs. Its one argument is the folder that the launcher made."""

import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from ..pipelines.runtime.errors import SvfaceError
from .launch import FAILURE, RESULT, STOP, STORE, WORK
from .signals import STOP_SIGNALS


def main(folder: Path) -> int:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: (folder / STOP).touch())
    threading.Thread(target=_follow_launcher, daemon=True).start()
    rank = os.environ["RANK"]
    try:
        from .rank import run_as_rank

        work = pickle.loads((folder / WORK).read_bytes())
        result = run_as_rank(work, (folder / STOP).exists, (folder / STORE).as_uri())
    except SvfaceError as error:
        return _report(folder, rank, error)
    except Exception:
        return _report(folder, rank, SvfaceError(f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}"))
    if rank == "0":
        (folder / RESULT).write_bytes(pickle.dumps(result))
    return 0


def _report(folder: Path, rank: str, error: SvfaceError) -> int:
    """Only the first failure is kept: those of the other ranks repeat it, or follow from it."""
    own = folder / f"{FAILURE}-{rank}"
    own.write_bytes(pickle.dumps(error))
    with suppress(FileExistsError):
        (folder / FAILURE).symlink_to(own)
    return error.exit_code


def _follow_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    code = main(Path(sys.argv[1]))
    sys.stdout.flush()
    os._exit(code)  # a process group whose peers are gone can hang or abort in an orderly exit
