"""Entry points of the lab's SGLang plugin. Never install it beside a production engine."""


def activate() -> str:
    return "kvwatch_lab_plugin.cpu.LabPlatform"


def install() -> None:
    from . import cpu, cpu_savings, kernel_faults, page_faults, stalls, transfer_faults

    cpu.avoid_cuda_paths()
    cpu_savings.install()
    transfer_faults.install()
    page_faults.install()
    kernel_faults.install()
    stalls.install()
