"""Refuses other libraries' transforms, which take one image and not a dict of NumPy arrays."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_LIBRARIES = {"torchvision", "timm", "kornia", "albumentations", "imgaug", "monai"}
_CONTAINERS = {"Compose", "Sequential", "ModuleList", "RandomApply", "RandomChoice", "RandomOrder"}
_MIX_ROWS = {"MixUp", "CutMix", "Mixup", "FastCollateMixup", "RandomMixUpV2", "RandomCutMixV2"}
_MOVE_PIXELS = {
    *("RandomHorizontalFlip", "RandomVerticalFlip", "RandomCrop", "RandomResizedCrop"),
    *("RandomRotation", "RandomAffine", "RandomPerspective", "ElasticTransform", "RandomZoomOut"),
    *("AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix"),
    "RandomResizedCropAndInterpolation",
}
_V2 = "torchvision.transforms.v2"
_PER_IMAGE = "ladle.transforms.PerImage"


def refuse_foreign(transform: Any) -> None:
    for part in _parts(transform):
        library, name = _library(part), _name(part)
        is_plain_container = library == "torchvision" and name in _CONTAINERS
        is_v1_lambda = name == "Lambda" and not type(part).__module__.startswith(_V2)
        if library is None or is_plain_container or (library == "torchvision" and is_v1_lambda):
            continue
        raise TypeError(
            f"{library}'s {name} cannot work on a loader's batch, which is a dict of NumPy arrays. "
            + _advice(library, name)
        )


def _advice(library: str, name: str) -> str:
    if name in _MIX_ROWS:
        return "It mixes rows, so call it on the tensors in your training loop."
    if library == "torchvision" or library == "timm":
        return (
            f"Write {_PER_IMAGE}(transform) in its place, which calls it on each image as a "
            "PIL.Image. Put several in one Compose, with ToTensor() or ToImage() before any that "
            "need tensors."
        )
    if library == "albumentations":
        return (
            f"Write {_PER_IMAGE}(augment) in its place, with\n"
            "def augment(image):\n"
            "    transform.set_random_seed(random.getrandbits(32))\n"
            '    return transform(image=np.asarray(image))["image"]'
        )
    return (
        f"Write {_PER_IMAGE}(fn) in its place, with a function that takes one PIL.Image, converts "
        "it and calls the transform."
    )


def moves_pixels(transform: Any) -> bool:
    """Whether it is known to move pixels at random."""
    return any(_library(part) and _name(part) in _MOVE_PIXELS for part in _parts(transform))


def _parts(transform: Any) -> Iterator[Any]:
    """The transform, and all that it passes its argument on to."""
    if isinstance(transform, functools.partial):
        yield from _parts(transform.func)
    elif inspect.ismethod(transform) and transform.__name__ in ("__call__", "forward"):
        yield from _parts(transform.__self__)
    else:
        yield transform
        if _name(transform) in _CONTAINERS and _package(type(transform)) in {"torch", *_LIBRARIES}:
            inner = getattr(transform, "transforms", transform)
            if np.iterable(inner):
                for one in inner:
                    yield from _parts(one)


def _library(transform: Any) -> str | None:
    """The library whose code a call runs first. A subclass may have replaced that code."""
    owner = transform
    if not inspect.isroutine(transform):
        classes = transform.__mro__ if isinstance(transform, type) else type(transform).__mro__
        calls = (one for one in classes if {"__call__", "forward"} & vars(one).keys())
        owner = next(calls, None)
    return package if (package := _package(owner)) in _LIBRARIES else None


def _package(value: Any) -> str:
    return (getattr(value, "__module__", None) or "").partition(".")[0]


def _name(transform: Any) -> str:
    return getattr(transform, "__name__", None) or type(transform).__name__


@contextlib.contextmanager
def refusing_v2_on_arrays() -> Iterator[None]:
    """torchvision's v2 transforms return NumPy arrays unchanged. In here, they raise instead."""
    if _V2 not in sys.modules:
        yield
        return
    thread = threading.get_ident()

    def check(module: Any, arguments: Any) -> None:
        name = type(module).__name__
        if threading.get_ident() != thread or not type(module).__module__.startswith(_V2):
            return
        if name in _CONTAINERS or (
            name.startswith(("To", "Lambda", "Identity")) and name != "ToDtype"
        ):
            return
        leaves = list(_leaves(arguments))
        has_arrays = any(isinstance(one, np.ndarray) and one.ndim > 1 for one in leaves)
        if has_arrays and not any(map(_is_tensor_or_pil_image, leaves)):
            raise TypeError(
                f"torchvision's {name} was called on NumPy arrays, which it returns unchanged. "
                + _advice("torchvision", name)
            )

    with sys.modules["torch"].nn.modules.module.register_module_forward_pre_hook(check):
        yield


def _is_tensor_or_pil_image(value: Any) -> bool:
    return isinstance(value, sys.modules["torch"].Tensor | sys.modules["PIL.Image"].Image)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for one in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(one)
    else:
        yield value
