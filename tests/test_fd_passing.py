"""A rank's memory goes to its own user's processes, and to no others."""

import os
import socket
from contextlib import ExitStack, contextmanager

import pytest

import tilewire as tw
from tilewire.runtime.control.fd_passing import fetch, offering
from tilewire.runtime.control.shared_memory import SharedMemory

pytestmark = pytest.mark.cpu

OTHER_USER = 12345


def test_a_file_can_be_fetched_while_it_is_on_offer():
    memory = SharedMemory.create(8)
    with offering(memory.fd) as address:
        fetched = SharedMemory(fetch(address, "rank 0", timeout=10))
    memory.buffer[:2] = b"ok"
    assert fetched.buffer[:2] == b"ok" and not os.get_inheritable(fetched.fd)
    with pytest.raises(tw.RankFailure, match="rank 0 ended"):
        fetch(address, "rank 0", timeout=10)


def test_a_rank_that_does_not_answer_is_named():
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind("")
        silent.listen()
        with pytest.raises(tw.WaitTimeout, match="rank 3"):
            fetch(silent.getsockname()[1:].decode(), "rank 3", timeout=0.01)


@contextmanager
def as_another_user():
    """The kernel notes whose a socket is when it listens or connects."""
    if os.geteuid() != 0:
        pytest.skip("needs root, to change its user")
    os.seteuid(OTHER_USER)
    try:
        yield
    finally:
        os.seteuid(0)


def test_another_user_gets_nothing():
    memory = SharedMemory.create(8)
    with offering(memory.fd) as address, socket.socket(socket.AF_UNIX) as connection:
        with as_another_user():
            connection.connect(f"\0{address}")
        assert socket.recv_fds(connection, 1, 1)[1] == []
        SharedMemory(fetch(address, "rank 0", timeout=10))


def test_nothing_is_taken_from_another_user():
    memory = SharedMemory.create(8)
    with ExitStack() as stack:
        with as_another_user():
            address = stack.enter_context(offering(memory.fd))
        with pytest.raises(tw.TilewireError, match="one user"):
            fetch(address, "rank 0", timeout=10)
