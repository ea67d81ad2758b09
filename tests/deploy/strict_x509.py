"""`tensorloft`, with urllib3 as strict about certificates as it is on Python 3.13 and later."""

import runpy
import sys
from types import SimpleNamespace

from urllib3.util import ssl_

if __name__ == "__main__":
    ssl_.sys = SimpleNamespace(**{**vars(sys), "version_info": max(sys.version_info[:2], (3, 13))})
    runpy.run_module("tensorloft", run_name="__main__")
