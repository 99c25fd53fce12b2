"""`python -m tests.cli.killed FOLDER EVENT PATTERN ARGUMENTS...` runs the command in FOLDER.

It gets SIGKILL just before the first audited EVENT, such as "open", whose arguments match PATTERN.
"""

import os
import re
import signal
import sys

from nemo_sft.cli import main

if __name__ == "__main__":
    folder, fatal, pattern, *arguments = sys.argv[1:]

    def kill(event, details):
        if event == fatal and re.search(pattern, str(details)):
            os.kill(os.getpid(), signal.SIGKILL)

    os.chdir(folder)
    sys.addaudithook(kill)
    main(["train", *arguments])
