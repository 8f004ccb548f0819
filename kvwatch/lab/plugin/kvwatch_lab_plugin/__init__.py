"""Entry points of the lab's SGLang plugin. Never install it beside a production engine."""

import os


def activate() -> str:
    return "kvwatch_lab_plugin.cpu.LabPlatform"


def install() -> None:
    from . import cpu, page_faults, stalls, transfer_faults

    cpu.avoid_cuda_paths()
    cpu.save_processor_time()
    transfer_faults.install()
    page_faults.install()
    stalls.install()
    if os.environ.get("KVWATCH_LAB_SPECULATES"):
        from . import speculation

        speculation.install()
