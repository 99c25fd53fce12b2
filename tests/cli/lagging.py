"""`torchrun -m tests.cli.lagging ARGUMENTS...` runs the command while one of gloo's threads keeps asking for the GIL.

On a busy machine, the thread that lets go of the last collective's tensors does so by chance. Each rank also leaves
work for its exit, as a logger does.
"""

import atexit
import sys
import threading
import time

import torch.distributed as dist

from nemo_sft.cli import main


def lag(_):
    while True:
        time.sleep(0.01)


def finish_late():
    threading.main_thread().join()
    time.sleep(0.2)
    print("A thread finished.")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    group = dist.new_group()
    if dist.get_rank() == 0:
        dist.barrier(group, async_op=True).get_future().add_done_callback(lag)
    dist.barrier()  # Only now can the other one end, so its callback runs in gloo's thread.
    if dist.get_rank() == 1:
        dist.barrier(group)
    threading.Thread(target=finish_late).start()
    sys.stdout.reconfigure(write_through=False)  # torchrun turns buffering off, and other launchers do not.
    atexit.register(print, "An exit handler ran.")
    main(["train", *sys.argv[1:]])
