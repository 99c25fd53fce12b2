"""Run by test_unlearned.py: Lightning starts two ranks, and this process saves what they trained."""

import os
import sys

from nemo_sft import SFTDataModule, SFTModule
from tests.serving.base import CHATML, CHATS
from tests.training import runs

if __name__ == "__main__":
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    name, folder = sys.argv[1:]
    module = SFTModule(name, 0.02, lora={})
    data = SFTDataModule(CHATS, tokenizer=name, seq_length=96, chat_template=CHATML)
    runs.lightning(max_steps=1, devices=2, strategy="ddp_fork").fit(module, datamodule=data)
    module.save_pretrained(folder, merge=True)
