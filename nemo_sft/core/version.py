"""The version, kept out of the package's `__init__`, which imports every module and so can be imported by none."""

__version__ = "0.3.0"
