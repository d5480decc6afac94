"""Moves the test run into a network namespace that has only a loopback interface.

Orthanc cannot be told to listen on loopback alone, so its tests are skipped where this fails.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

CLONE_NEWUSER = 0x10000000
CLONE_NEWNET = 0x40000000
SIOCSIFFLAGS = 0x8914
IFF_UP = 0x1
ISOLATED_VARIABLE = "PERINODE_TEST_NETWORK_ISOLATED"


def is_network_isolated():
    return ISOLATED_VARIABLE in os.environ


def isolate_network():
    """Enter the namespace, which child processes inherit. Do nothing if the kernel refuses."""
    user_id, group_id = os.geteuid(), os.getegid()
    flags = CLONE_NEWNET if user_id == 0 else CLONE_NEWNET | CLONE_NEWUSER
    if user_id != 0 and not can_configure_user_namespace():
        return
    if ctypes.CDLL(None).unshare(flags) != 0:
        return
    if user_id != 0:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user_id} {user_id} 1")
        Path("/proc/self/gid_map").write_text(f"{group_id} {group_id} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.environ[ISOLATED_VARIABLE] = "1"


def can_configure_user_namespace():
    """AppArmor may grant the namespace without its capabilities, and it cannot be left again."""
    restriction = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
    return not restriction.exists() or restriction.read_text().strip() == "0"


if sys.platform == "linux" and not is_network_isolated():
    isolate_network()
