"""Entry points of the lab's SGLang plugin. Never install it beside a production engine."""


def activate() -> str:
    return "kvwatch_lab_plugin.cpu.LabPlatform"


def install() -> None:
    from . import cpu, faults

    cpu.avoid_cuda_paths()
    faults.install()
