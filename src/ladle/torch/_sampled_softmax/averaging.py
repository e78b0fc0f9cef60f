"""Lets the head in an AveragedModel follow its source, since that updates only parameters."""

import functools
import weakref
from typing import Any

import torch

# For each head that is a deep copy, the one that it was copied from.
_originals = weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[Any]]()


class Source:
    def __init__(self, head: Any) -> None:
        self._head, self._changes = head, head._changes

    def if_changed(self) -> Any:
        """The head, if it has changed since the last call."""
        before, self._changes = self._changes, self._head._changes
        return self._head if before != self._changes else None


def note_copy(copy: torch.nn.Module, original: torch.nn.Module) -> None:
    _register_hook()
    _originals[copy] = weakref.ref(original)


@functools.cache
def _register_hook() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_link_heads)


def _link_heads(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if isinstance(parent, torch.optim.swa_utils.AveragedModel) and child is not None:
        for head in child.modules():
            if head in _originals and (original := _originals[head]()) is not None:
                vars(head)["_source"] = Source(original)
