"""Keeps Triton's compiler from taking over the signals that stop a job.

Triton's first compilation in a process lets LLVM install signal handlers of its own. The one for SIGUSR1
drops the signal, so a job would miss SLURM's warning of its time limit. LLVM installs them only once.
"""

import ctypes
import logging
import signal

from .errors import first_line
from .libraries import is_installed
from .signals import STOP_SIGNALS

log = logging.getLogger(__name__)

SIGACTION_BYTES = 256  # more than the struct has on any platform


def keep_signals_from_triton() -> None:
    """Have LLVM install its handlers now, and put back those that were there. Any thread may call it."""
    if not is_installed("triton"):
        return
    sigaction = ctypes.CDLL(None).sigaction  # Python's own function works only in the main thread
    actions = {n: ctypes.create_string_buffer(SIGACTION_BYTES) for n in (*STOP_SIGNALS, signal.SIGUSR2)}
    for number, action in actions.items():
        sigaction(number, None, action)
    try:
        _run_no_passes()
    except Exception as error:  # these names are private, and no run should fail for them
        log.warning(
            "This version of Triton may swallow SIGUSR1 once it has compiled a kernel (%s). "
            "Stop the job with SIGTERM, or install the version of constraints.txt.", first_line(error),
        )  # fmt: skip
    finally:
        for number, action in actions.items():
            sigaction(number, action, None)


def _run_no_passes() -> None:
    """Do the least that counts as a compilation. A real one would leave LLVM the signals for a second."""
    from triton._C.libtriton import ir

    context = ir.context()
    ir.pass_manager(context).run(ir.builder(context).create_module(), "svface")
