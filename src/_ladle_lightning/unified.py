"""The entry point for the lightning distribution."""

from lightning.pytorch import Callback

from _ladle_lightning.resume import ResumeHooks, hide_announcement


class LadleResume(ResumeHooks, Callback):
    pass


def callbacks() -> list[Callback]:
    hide_announcement("lightning.fabric.utilities.registry")
    return [LadleResume()]
