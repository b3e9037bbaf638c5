"""Lets a local rank call a function in the process that launched it, where the function's variables live."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import Any

from ...pipelines.runtime.errors import Stopped, SvfaceError
from ...pipelines.runtime.temporary import temporary_folder

Function = Callable[[Any], object]


@contextmanager
def relayed(function: Function | None) -> Iterator[Function | None]:
    """Yield a picklable proxy. If `function` raises, the ranks save and stop, and the block raises it."""
    if function is None:
        yield None
        return
    raised: list[BaseException] = []

    def serve(listener: Listener) -> None:
        while True:
            with suppress(OSError, EOFError), listener.accept() as connection:  # a rank may be killed
                if (argument := connection.recv()) is None:
                    return
                try:
                    function(argument)
                except BaseException as error:
                    raised.append(error)
                connection.send(bool(raised))

    # The socket is in a folder that only this user can enter.
    with temporary_folder() as folder, Listener(str(Path(folder, "relay"))) as own:
        thread = threading.Thread(target=serve, args=(own,), name="svface-callback", daemon=True)
        thread.start()
        try:
            yield partial(_call, own.address)
        except SvfaceError:
            if raised and not isinstance(raised[0], Stopped):
                raise raised[0] from None
            raise
        finally:
            with Client(own.address) as connection:
                connection.send(None)
            thread.join()


def _call(address: str, argument: object) -> None:
    try:
        with Client(address) as connection:
            connection.send(argument)
            has_raised = connection.recv()
    except (OSError, EOFError):  # the launcher was killed
        has_raised = True
    if has_raised:
        raise Stopped
