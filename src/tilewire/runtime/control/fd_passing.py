"""Passing file descriptors between the processes of one user, whatever their user namespaces and folders.

The sockets have abstract names, and so no file to share or to leave behind. Nor have they permissions, so
each side asks the kernel who the other is.
"""

import os
import socket
import socketserver
import struct
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tilewire.errors import RankFailure, TilewireError, WaitTimeout
from tilewire.runtime.control.node import Control
from tilewire.runtime.control.shared_memory import SharedMemory

_POLL_SECONDS = 0.005
_CREDENTIALS = struct.Struct("iII")  # process, user and group
_EVERY_USER = 2**32 - 1


def _stands_for_unmapped_users(user: int) -> bool:
    """A user namespace shows all users that it does not map under one id."""
    overflow = Path("/proc/sys/kernel/overflowuid")
    if not overflow.exists() or user != int(overflow.read_text()):
        return False
    return sum(map(int, Path("/proc/self/uid_map").read_text().split()[2::3])) < _EVERY_USER


def _is_from(connection: socket.socket, user: int) -> bool:
    _, theirs, _ = _CREDENTIALS.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )
    return theirs == user and not _stands_for_unmapped_users(user)


@contextmanager
def offering(fd: int) -> Iterator[str]:
    """An address from which this user's processes can `fetch` the file, until the block ends."""
    address, user = f"tilewire-{uuid.uuid4()}", os.geteuid()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            if _is_from(self.request, user):
                with suppress(ConnectionError):
                    socket.send_fds(self.request, [b"\0"], [fd])

    with socketserver.UnixStreamServer(f"\0{address}", Handler) as server:
        server.socket.listen(socket.SOMAXCONN)  # all ranks come at once
        threading.Thread(target=server.serve_forever, args=(_POLL_SECONDS,), daemon=True).start()
        try:
            yield address
        finally:
            server.shutdown()


def fetch(address: str, whose: str, timeout: float) -> int:
    """The caller owns the descriptor."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout)
        try:
            connection.connect(f"\0{address}")
            fds = socket.recv_fds(connection, 1, 1)[1] if _is_from(connection, os.geteuid()) else []
        except ConnectionError as error:
            raise RankFailure(f"{whose} ended while the world was starting") from error
        except TimeoutError as error:
            raise WaitTimeout(f"{whose} did not share its memory within {timeout:g} s") from error
    if not fds:
        raise TilewireError(
            f"{whose} did not share its memory: the ranks of a machine must run as one user, whom their "
            "user namespaces map, and must be able to open more files (ulimit -n)"
        )
    os.set_inheritable(fds[0], False)
    return fds[0]


def gather_fds(control: Control, own: int) -> dict[int, int]:
    """Collective. Every other rank's file, by rank. The caller owns the descriptors."""
    with offering(own) as address, ExitStack() as on_failure:
        fds = {}
        for rank, theirs in enumerate(control.exchange("start-up", address)):
            if rank != control.rank:
                fds[rank] = fetch(theirs, f"rank {rank}", control.timeout)
                on_failure.callback(os.close, fds[rank])
        control.exchange("start-up", None)  # all have fetched
        on_failure.pop_all()
        return fds


def share_memory(control: Control, own: SharedMemory) -> list[SharedMemory]:
    """Collective. Every rank's memory."""
    fds = gather_fds(control, own.fd)
    return [SharedMemory(fds[rank]) if rank in fds else own for rank in range(control.size)]
