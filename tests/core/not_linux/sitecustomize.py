"""On PYTHONPATH, this takes from Python what macOS lacks, in child processes too."""

import ctypes  # noqa: F401
import errno
import fcntl
import mmap
import os
import re
import resource
import select
import selectors
import signal
import socket
import sys
import sysconfig
import tempfile
import time
import urllib.request  # noqa: F401  (On a Mac, it and ctypes import modules that are not here.)

ABSENT = {
    os: "sched_(?!yield|get_priority).*|posix_f.*|POSIX_FADV_.*|memfd_create|MFD_.*|RWF_.*|pipe2"
    "|O_(TMPFILE|DIRECT|NOATIME|PATH|LARGEFILE)|.*xattr|fdatasync|copy_file_range|splice|eventfd.*"
    "|pidfd_open|getrandom|waitid|[gs]etres[ug]id|unshare|setns|timerfd_.*",
    mmap: "MADV_(?!NORMAL|RANDOM|SEQUENTIAL|WILLNEED|DONTNEED|FREE).*|MAP_(POPULATE|STACK)",
    fcntl: "F_([GS]ETSIG|[GS]ETPIPE_SZ|[GS]ETLEASE|NOTIFY|OFD_.*|.*SEAL.*)|FICLONE.*",
    resource: "RUSAGE_THREAD|prlimit|RLIMIT_(MSGQUEUE|NICE|RTPRIO|RTTIME|SIGPENDING)",
    select: "(?i:epoll.*)",
    selectors: "EpollSelector",
    signal: "SIG(RTMIN|RTMAX|PWR|POLL|CLD)|pidfd_send_signal|sigwaitinfo|sigtimedwait",
    socket: "MSG_(NOSIGNAL|MORE|ERRQUEUE)|SOCK_(CLOEXEC|NONBLOCK)|SO_(PEERCRED|DOMAIN|PROTOCOL)"
    "|TCP_(INFO|CORK|KEEPIDLE|QUICKACK|USER_TIMEOUT|CONGESTION|DEFER_ACCEPT)",
    time: "CLOCK_(BOOTTIME|TAI)|pthread_getcpuclockid",
}
ABSENT_FROM_LIBC = "gnu_get_libc_version|mallopt|malloc_trim|(posix_)?fallocate|prctl|gettid"
OPEN_MAX = 10_240


def refuse(event, arguments):
    if event in ("open", "os.listdir", "os.scandir"):
        if str(arguments[0]).startswith(("/proc/", "/sys/", "/dev/shm")):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), arguments[0])
    elif event == "ctypes.dlsym" and re.fullmatch(ABSENT_FROM_LIBC, str(arguments[1])):
        raise AttributeError(arguments[1])
    elif event == "resource.setrlimit":
        kind, (soft, _) = arguments
        if kind == resource.RLIMIT_NOFILE and soft > OPEN_MAX:
            raise ValueError("current limit exceeds maximum limit")


if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    sysconfig.get_config_vars()  # Its file is named for the platform.
    sys.platform = "darwin"
    for module, pattern in ABSENT.items():
        for name in filter(re.compile(pattern).fullmatch, dir(module)):
            delattr(module, name)
    selectors.DefaultSelector = selectors.PollSelector
    tempfile._O_TMPFILE_WORKS = False
    sys.addaudithook(refuse)
