"""`python -m tests.support.patient_rank ARGUMENTS` is `python ARGUMENTS`, but a rank sleeps while it waits.

MLX's ring spins on its sockets. With more ranks than cores, each message would cost a whole time slice.
"""

import os
import runpy
import socket
import struct
import sys
from contextlib import suppress

import mlx.core as mx

LONGEST_WAIT = struct.pack("ll", 0, 1000)  # a millisecond; one thread both sends and receives, so it cannot block


def sockets():
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # it is something else
            socket.socket(fileno=descriptor).detach()
            found.add(descriptor)
    return found


def wait_without_spinning(descriptor):
    with socket.socket(fileno=os.dup(descriptor)) as connection:
        connection.setblocking(True)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            connection.setsockopt(socket.SOL_SOCKET, option, LONGEST_WAIT)


def main():
    connect = mx.distributed.init

    def connect_patiently(*arguments, **options):
        before = sockets()
        group = connect(*arguments, **options)
        for descriptor in sockets() - before:
            wait_without_spinning(descriptor)
        return group

    mx.distributed.init = connect_patiently
    if sys.argv[1] == "-m":
        sys.argv = sys.argv[2:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = sys.argv[1:]
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
