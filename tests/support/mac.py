"""Makes this machine, whatever it is, look like a given Mac. Only the platform's edge is faked."""

import os
import platform
import struct
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace

import mlx.core as mx
import psutil

from exaone_mlx.machine import holders, memory
from exaone_mlx.support.units import GIB


@dataclass
class Mac:
    wired: list[int] = field(default_factory=list)  # each limit that the process set
    footprints: dict[int, int] = field(default_factory=dict)  # by process id
    wired_by_all: list[int] = field(default_factory=lambda: [0])  # at each look; the last one lasts


def pretend_mac(monkeypatch, installed_gb, wired_gb=None, macos="15.6"):
    mac, sysconf = Mac(), os.sysconf
    wired_limit = int((wired_gb or installed_gb * 3 / 4) * GIB)
    pages = int(installed_gb * GIB) // sysconf("SC_PAGE_SIZE")

    def device_info():
        return {"max_recommended_working_set_size": wired_limit, "memory_size": installed_gb * GIB}

    def set_wired_limit(limit):
        assert limit <= wired_limit, "MLX refuses this"
        mac.wired.append(limit)

    def proc_pid_rusage(pid, flavor, usage):
        struct.pack_into("16s10Q", usage, 0, b"", *[0] * 7, mac.footprints.get(pid, 0), 0, 0)  # rusage_info_v0

    def virtual_memory():
        looks = mac.wired_by_all
        return SimpleNamespace(wired=looks.pop(0) if len(looks) > 1 else looks[0])

    monkeypatch.setattr(holders, "_libproc", lambda: SimpleNamespace(proc_pid_rusage=proc_pid_rusage))
    monkeypatch.setattr(psutil, "virtual_memory", virtual_memory)
    monkeypatch.setattr(memory, "_wired_owners", set())  # models that earlier tests left open are not on this Mac
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(platform, "mac_ver", lambda: (macos, ("", "", ""), "arm64"))
    monkeypatch.setattr(os, "sysconf", lambda name: pages if name == "SC_PHYS_PAGES" else sysconf(name))
    monkeypatch.setattr(mx, "device_info", device_info)
    monkeypatch.setattr(mx, "set_wired_limit", set_wired_limit)
    return mac
