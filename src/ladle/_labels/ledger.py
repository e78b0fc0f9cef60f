"""Version 1 pickles of a Vocab import this name."""

from ladle._labels.key_log import LogState as Mark  # noqa: F401
