"""The `nemo-sft` command."""

from nemo_sft.cli.commands import main as main
