"""How a plan is put to users."""

from calotype.memory.plan import GIB, Footprint, MemoryPlan


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if abs(size) >= GIB / 10 else f"{size / 2**20:.1f} MiB"


def what_is_offloaded(plan: MemoryPlan, footprint: Footprint) -> str:
    placement = plan.placement
    parts = []
    if placement.offload != "none" and footprint.encoder_bytes:
        parts.append("the encoders")
    if placement.swaps_experts:
        parts.append("the idle expert")
    if placement.streamed:
        parts.append(f"{placement.streamed} of {footprint.num_blocks} blocks")
    return " and ".join(parts) or "nothing"


def summary(plan: MemoryPlan, footprint: Footprint) -> str:
    on_host = f" to {gib(plan.placement.on_host)} of host memory" if plan.placement.on_host else ""
    peak = f"the GPU's peak is planned at {gib(plan.peak)} of the {gib(plan.budget)} that it may use"
    return f"offloading {what_is_offloaded(plan, footprint)}{on_host}; {peak}"


def host_shortage(needed: int, available: int) -> str:
    """Empty if there is none."""
    if needed <= available:
        return ""
    return f"offload needs {gib(needed)} of host memory, where there is {gib(available)}"
