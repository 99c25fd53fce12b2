"""The `nemo-sft` command, found as a shell finds it."""

from importlib.metadata import entry_points

main = entry_points(group="console_scripts")["nemo-sft"].load()
