"""Runs the script in its arguments, and exits without shutting the interpreter down.

A gloo thread needs the GIL to free a finished collective. If it asks while Python shuts down, torch aborts the process.
Under DDP those threads outlive even `destroy_process_group`, so a plain script can fail after its last line.
"""

import os
import runpy
import sys

del sys.argv[0]
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
kept_alive = runpy.run_path(sys.argv[0], run_name="__main__")
os._exit(0)
