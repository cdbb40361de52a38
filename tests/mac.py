"""Makes this machine, whatever it is, look like a given Mac. Only the platform's edge is faked."""

import os
import platform
import sys
from dataclasses import dataclass, field

import mlx.core as mx

from exaone_mlx.units import GIB


@dataclass
class Mac:
    wired: list[int] = field(default_factory=list)


def pretend_mac(monkeypatch, installed_gb, wired_gb=None, macos="15.6"):
    mac, sysconf = Mac(), os.sysconf
    wired_limit = int((wired_gb or installed_gb * 3 / 4) * GIB)
    pages = int(installed_gb * GIB) // sysconf("SC_PAGE_SIZE")

    def device_info():
        return {"max_recommended_working_set_size": wired_limit, "memory_size": installed_gb * GIB}

    def set_wired_limit(limit):
        assert limit <= wired_limit, "MLX refuses this"
        mac.wired.append(limit)

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(platform, "mac_ver", lambda: (macos, ("", "", ""), "arm64"))
    monkeypatch.setattr(os, "sysconf", lambda name: pages if name == "SC_PHYS_PAGES" else sysconf(name))
    monkeypatch.setattr(mx, "device_info", device_info)
    monkeypatch.setattr(mx, "set_wired_limit", set_wired_limit)
    return mac
