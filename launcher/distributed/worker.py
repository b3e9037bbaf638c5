"""The program that each rank of `--nproc` runs. Its arguments are the launcher's folder and the rank."""

import faulthandler
import os
import pickle
import sys
import threading
import time
from pathlib import Path

from ...pipelines.runtime.errors import SvfaceError
from .local_ranks import ERRORS, FAILURE, RESULT, STACKS, WORK
from .signals import SECONDS_TO_SAVE, STACK_SIGNAL, on_stop_signal


def main(folder: Path, rank: int) -> None:
    stop = threading.Event()
    threading.Thread(target=_follow_launcher, args=(stop,), daemon=True).start()
    with on_stop_signal(stop.set), (folder / STACKS).open("a") as stacks:
        faulthandler.register(STACK_SIGNAL, stacks)
        from .rank import run_as_rank
        from .shutdown import ExitReason, print_reason

        def report(reason: ExitReason) -> None:
            draft = folder / f"{FAILURE}-{rank}"
            try:
                draft.write_bytes(pickle.dumps(ERRORS.get(reason.exit_code, SvfaceError)(reason.message)))
                draft.replace(folder / FAILURE)
            except OSError:  # a full disk may be the very cause
                print_reason(reason)

        rank_envs, work = pickle.loads((folder / WORK).read_bytes())
        result = run_as_rank(lambda job: pickle.loads(work)(job), rank_envs[rank], stop.is_set, report)
        if rank == 0:
            (folder / RESULT).write_bytes(pickle.dumps(result))
        sys.stdout.flush()
        os._exit(0)  # unloading torch takes a second, and a late signal would count as a failure


def _follow_launcher(stop: threading.Event) -> None:
    """Stop when the launcher's pipe closes.

    A launcher that was killed passes nothing on, but its ranks can still save.
    """
    os.read(sys.stdin.fileno(), 1)
    stop.set()
    time.sleep(SECONDS_TO_SAVE)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
