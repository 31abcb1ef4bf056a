"""The engine's start: checking the parallel layout, sizing the K/V pool, and warming up."""

import dataclasses
import itertools
from typing import Any

from calotype.config import DiffusionConfig
from calotype.engine.capabilities import get_dummy_run_num_frames
from calotype.engine.core import EngineCore, startup_logger
from calotype.engine.intake import plan_request
from calotype.engine.output_processor import RequestTracker
from calotype.errors import EngineDeadError, InvalidRequestError
from calotype.inputs.own_requests import USUAL_SIDE, own_request, pages_needed, useful_pages
from calotype.inputs.planner import Planner
from calotype.ipc import export
from calotype.ipc.messages import Rpc
from calotype.logs import get_logger
from calotype.outputs import DiffusionOutput
from calotype.request import DiffusionRequest
from calotype.scheduler import Capacity

logger = get_logger(__name__)

# (token budget, tokens from which a forward is efficient). Matrix products saturate a core at a few dozen rows
# and a large GPU at about a thousand; beyond the budget, batching only makes everyone wait.
_TOKENS = {"cpu": (1024, 128), "cuda": (8192, 1024)}
_PROMPTS_AHEAD = 8  # the waiting requests whose prompts may share a visit of an offloaded encoder


def check_layout(config: DiffusionConfig, planner: Planner) -> None:
    """Refuse a parallel layout that the model cannot be divided into, and name those that it can."""
    if config.replica_size == 1:
        return
    if not planner.supports_step_execution:
        raise InvalidRequestError(
            f"{planner.checkpoint.pipeline} runs whole on one device; use data_parallel_size={config.world_size}"
        )
    heads, widths = planner.sharded_counts()
    tensor = config.tensor_parallel_size
    sequence = config.sequence_parallel_size
    asked = f"tensor_parallel_size x sequence_parallel_size is {tensor} x {sequence}"
    others = "Other GPUs can go to data_parallel_size or cfg_parallel_size=2"
    if planner.shares_unevenly:
        if tensor * sequence > heads:
            raise InvalidRequestError(f"{asked}, and the model has only {heads} K/V heads to divide. {others}")
        return

    def works(tensor: int, sequence: int) -> bool:
        return heads % (tensor * sequence) == 0 and all(width % tensor == 0 for width in widths)

    if works(tensor, sequence):
        return
    pairs = itertools.product(range(1, tensor * sequence + 1), repeat=2)
    possible = ", ".join(f"{t} x {s}" for t, s in pairs if t * s <= tensor * sequence and works(t, s))
    counts = f"{heads} heads"
    if widths:
        counts += f" and feed-forward width {widths[0]}"
    raise InvalidRequestError(f"{asked}, which does not divide the model's {counts}; these do: {possible}. {others}")


def allocate_pools(core: EngineCore, config: DiffusionConfig, planner: Planner) -> None:
    """Wait for the model to load, and give every replica its pool: of a fixed size, or else of a measured one."""
    loaded = core.loaded.result()
    planner.adopt_report(loaded.report)
    budget, efficient = _TOKENS[loaded.device.partition(":")[0]]
    ranks = config.replica_size  # each computes its share of a forward
    budget = config.max_num_batched_tokens or budget * ranks

    def allocate(num_pages: int, max_pages: int = 0) -> None:
        roles = tuple(loaded.cache_roles)
        ahead = 0 if loaded.memory["offload"] == "none" else _PROMPTS_AHEAD
        if not config.kv_cache_pages:
            max_pages = max(max_pages, loaded.most_pages)
        capacity = Capacity(num_pages, budget, efficient * ranks, roles, planner.per_row_fields, max_pages, ahead)
        core.allocate_pools(capacity).result()

    if num_pages := config.kv_cache_pages or loaded.default_pages:
        plans_memory = loaded.device != "cpu" and (config.offload == "auto" or not config.kv_cache_pages)
        if config.gpu_memory_utilization != DiffusionConfig.gpu_memory_utilization and not plans_memory:
            logger.warning("gpu_memory_utilization has no effect: the pool is fixed at %d page(s)", num_pages)
        allocate(num_pages)
        return

    # The pool gets as many pages as the family has use for, unless requests of the default size need their memory.
    heavy = _own_request(planner, "size", planner.heavy_arguments(), USUAL_SIDE)
    needed = pages_needed(heavy, config.page_size)
    useful = useful_pages(needed, config)
    allocate(1)
    max_pages = max(_affordable_pages(core), needed)
    harmless = max(1, max_pages // 10)  # too few to be worth a measurement
    if useful <= harmless:
        allocate(useful, max_pages)
        return

    startup_logger.info("measuring memory")
    allocate(1, max_pages)
    copies = max(1, min(config.max_num_seqs, budget // heavy.plan.step_tokens))
    if failure := _run_on_every_replica(core, config, heavy, copies):
        logger.warning("a request of the default size fails here, though others may work: %s", failure.error)
        allocate(harmless, max_pages)
        return
    affordable = _affordable_pages(core)
    if affordable < needed:
        logger.warning("the model fills more than gpu_memory_utilization, so the pool has only %d pages", needed)
    allocate(min(useful, max(affordable, needed)), max_pages)


def _affordable_pages(core: EngineCore) -> int:
    """The pages that fit on every worker beside the most memory that it has used so far."""
    return min(core.collective_rpc(Rpc(0, "_affordable_pages")).result())


def warm_up(core: EngineCore, config: DiffusionConfig, planner: Planner) -> None:
    """Run a small request on every replica, unless the family declines."""
    pipeline = planner.checkpoint.pipeline
    takes_audio = planner.capabilities(pipeline).support_audio_input
    if config.family and config.family != "diffusers":
        pipeline = config.family
    frames = get_dummy_run_num_frames(pipeline, takes_audio)
    if frames <= 0 or not planner.warms_up:
        return
    startup_logger.info("warming up")
    arguments = planner.warmup_arguments()
    if "num_frames" in planner.all_parameters():
        arguments = {"num_frames": frames} | arguments
    failure = _run_on_every_replica(core, config, _own_request(planner, "warm-up", arguments, side=64))
    if failure is None:
        return
    if failure.error_type == "InvalidRequestError":
        # A tight pool, or a pipeline that wants other arguments, can still serve the user's requests.
        logger.warning("starting without a warm-up, which was refused: %s", failure.error)
        return

    # The small size was our choice. Only a model that also fails at its own size is taken to be broken.
    logger.warning("the warm-up failed, so the model's default size is tried: %s", failure.error)
    failure = _run_on_every_replica(
        core, config, _own_request(planner, "default", planner.heavy_arguments(), USUAL_SIDE)
    )
    if failure is None:
        return
    if failure.error_type != "InvalidRequestError" and not failure.out_of_memory:
        message = f"the engine could not start: while warming up, {failure.error}"
        if replaced := [f"the {name} {path}" for name, path in planner.checkpoint.components.items()]:
            message += f"; check that {' and '.join(replaced)} suit this checkpoint"
        raise EngineDeadError(message)
    logger.warning("a request of the default size fails here, though others may work: %s", failure.error)


def _own_request(planner: Planner, name: str, arguments: dict[str, Any], side: int) -> DiffusionRequest:
    """No limit applies to it."""
    request = own_request(planner, name, arguments, side, export)
    return plan_request(planner.without_limits(), request)


def _run_on_every_replica(
    core: EngineCore, config: DiffusionConfig, request: DiffusionRequest, copies: int = 1
) -> DiffusionOutput | None:
    """Returns the output of a copy that failed, if any."""
    trackers = []
    for replica, copy in itertools.product(range(config.data_parallel_size), range(copies)):
        renamed = dataclasses.replace(request, request_id=f"{request.request_id}-{replica}-{copy}")
        trackers.append(RequestTracker(renamed, pinned=replica))
    for tracker in trackers:
        core.add_request(tracker)
    outputs = [tracker.wait() for tracker in trackers]
    core.forget_history().result()
    return next((output for output in outputs if output.error is not None), None)
