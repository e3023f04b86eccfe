"""Python runs this file at its start, because distrun puts its archive first on PYTHONPATH.

A rank may run any Python, so this file uses no syntax that Python 2 lacks.
"""

import os
import sys


def is_our_archive(path):  # type: (str) -> bool
    parts = path.split("/")
    return len(parts) == 5 and parts[:2] == ["", "proc"] and parts[3] == "fd"


if sys.version_info >= (3, 8) and "DISTRUN_STANDBY" in os.environ:
    import distrun_standby

    distrun_standby.start()

if sys.version_info >= (3, 8) and "DISTRUN_OBSERVER" in os.environ:
    try:
        import distrun_observer

        distrun_observer.start()
    except OSError:
        pass  # The supervisor is out of reach, as from a container. The report will say so.

# The program sees the path that it would have without us, and gets its own sitecustomize.
sys.path[:] = [path for path in sys.path if not is_our_archive(path)]
this_module = sys.modules.pop("sitecustomize")
try:
    import sitecustomize  # noqa: F401
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", this_module)
