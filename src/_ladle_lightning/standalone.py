"""The entry point for the pytorch-lightning distribution."""

from pytorch_lightning import Callback

from _ladle_lightning.resume import ResumeHooks, hide_announcement


class LadleResume(ResumeHooks, Callback):
    pass


def callbacks() -> list[Callback]:
    hide_announcement("lightning_fabric.utilities.registry")
    return [LadleResume()]
