"""The entry point of the lab's vLLM plugin. Never install it beside a production engine."""

import os


def install() -> None:
    import vllm

    from . import cpu, page_faults

    if version := os.environ.get("KVWATCH_LAB_VERSION"):
        vllm.__version__ = version
    cpu.install(_in_worker)
    if os.environ.get("KVWATCH_LAB_FAULT_FILE"):
        page_faults.install()


def _in_worker() -> None:
    """Importing the CPU's worker rewrites parts of torch, so these wait until vLLM has done so."""
    from . import kernels, pass_faults, shortcuts, transfer_faults

    kernels.install()
    if os.environ.get("KVWATCH_LAB_SAVES_CPU"):
        shortcuts.install()
    if os.environ.get("KVWATCH_LAB_FAULT_FILE"):
        pass_faults.install()
        transfer_faults.install()
