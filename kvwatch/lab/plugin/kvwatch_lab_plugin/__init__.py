"""Entry points of the lab's SGLang plugin. Never install it beside a production engine."""

import os


def activate() -> str:
    if version := os.environ.get("KVWATCH_LAB_VERSION"):
        import sglang

        sglang.__version__ = version
    return "kvwatch_lab_plugin.cpu.LabPlatform"


def install() -> None:
    from . import cpu, page_faults, pass_faults, stalls, transfer_faults

    cpu.avoid_cuda_paths()
    cpu.save_processor_time()
    if has_faults := os.environ.get("KVWATCH_LAB_FAULT_FILE"):
        transfer_faults.install()
        page_faults.install()
        pass_faults.install()
        stalls.install()
    if os.environ.get("KVWATCH_LAB_SPECULATES"):
        from . import speculation

        speculation.install()
    if os.environ.get("KVWATCH_LAB_HAS_TIERS"):
        from . import tier_faults, tiers

        tiers.install()
        if has_faults:
            tier_faults.install()
    if os.environ.get("KVWATCH_LAB_SCALES_WEIGHTS"):
        from . import models, state_faults

        models.install()
        if has_faults:
            state_faults.install()
    if os.environ.get("KVWATCH_LAB_GATHERS"):
        from . import parallelism

        parallelism.install()
    if os.environ.get("KVWATCH_LAB_IS_SPARSE"):
        from . import sparse_attention

        sparse_attention.install()
