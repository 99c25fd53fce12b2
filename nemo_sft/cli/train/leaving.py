"""How a rank ends after a run that succeeded.

Gloo's threads outlive `destroy_process_group`, and one may still need the GIL to let go of the last collective's
tensors. If the interpreter is being torn down by then, the process aborts, and the launcher reports a failed run.
"""

import atexit
import os
import sys
import threading

import torch.distributed as dist


def leave_if_a_rank() -> None:
    """Do all that Python does at its exit, up to that teardown."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return
    dist.destroy_process_group()
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
