"""All that differs between Linux, macOS and Windows. Each module has the same names on every system.

The modules in `posix/` and `linux.py` say what those names do. Those of other systems only say what differs.
"""

import sys

if sys.platform == "win32":
    from treadle.system.windows import console, files, host, network, processes
else:
    from treadle.system.posix import console, files, network, processes

    if sys.platform == "darwin":
        from treadle.system import macos as host
    else:
        from treadle.system import linux as host

__all__ = ["console", "files", "host", "network", "processes"]
