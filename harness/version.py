"""The version of Farhand that is installed. The look-up is slow, so `harness` imports this on demand."""

from importlib.metadata import version

__version__ = version("farhand")
