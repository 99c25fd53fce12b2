"""Apart from the package's `__init__`, which no module may import: that names them all."""

__version__ = "0.1.0"
