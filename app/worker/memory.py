"""Decides how large the cache can be, by running the worst step and measuring what is left."""

import torch
from msgspec import structs

from ..config import EngineSettings
from ..errors import StartupError
from ..ops.base import Limits
from ..ops.cpu.cgroups import available_memory
from ..protocol import MAX_DRAFTS, MAX_TOP_LOGPROBS, Admission, Drafter, Drafts, Sampling, StepPlan
from ..sharding.partition import share
from .device import ranks_per_device
from .runner import Runner

GIB = 2**30
CPU_CACHE = GIB
CUDA_CONTEXT = GIB // 2  # taken before anything can be measured
GRAPH_RESERVE = GIB // 2  # the driver's copies of the graphs, and allocator slack
MAX_BLOCKS = 2**18  # keeps row numbers in the cache within 32 bits


class MemoryGauge:
    """Create it before the weights load."""

    def __init__(self, settings: EngineSettings, device: torch.device) -> None:
        self._settings, self._device = settings, device
        self._sharers = ranks_per_device(settings, device)
        self._free_at_start = self._free()

    def check_weights_fit(self, size: int) -> None:
        if size > self._free_at_start // self._sharers:
            raise self.too_large(f"Its weights need about {_in_units(size)} for each rank")

    def too_large(self, detail: str) -> StartupError:
        return StartupError(
            f"The model does not fit in the {_in_units(self._free_at_start)} free on "
            f"{self._device}. {detail}: use more GPUs with --tensor-parallel-size, "
            "a 16-bit --dtype, --quantize, a lower --max-num-seqs or --max-model-len, "
            "or a smaller model."
        )

    def cache_blocks(self, runner: Runner) -> int:
        block_size, one_state = runner.ops.block_size, runner.cache_bytes(0)
        block_bytes = runner.cache_bytes(1) - one_state
        if self._device.type == "cuda":
            room = (self._gpu_room(runner) - one_state) // block_bytes
            default = room
        else:
            room = (self._free() // self._sharers - one_state) // block_bytes
            one_context = -(-runner.limits.context // block_size)
            default = min(max(CPU_CACHE // block_bytes, one_context), room // 4)
        asked = self._settings.kv_cache_tokens
        blocks = default if asked is None else -(-asked // block_size)
        if room < 1 or blocks < 1:
            raise StartupError(
                "No memory is left for the cache: raise --gpu-memory-utilization, "
                "or lower --max-num-batched-tokens, --max-num-seqs or --max-model-len."
            )
        if blocks > room:
            raise StartupError(
                f"There is memory for {room * block_size} tokens of cache; lower --kv-cache-tokens."
            )
        return min(blocks, MAX_BLOCKS // len(runner.cache_groups))

    def _free(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.mem_get_info()[0]
        return available_memory()

    def _gpu_room(self, runner: Runner) -> int:
        limits, drafter, draws = runner.limits, runner.drafter, runner.limits.sequences
        forward, sampling = _measure(runner, _worst_plan(limits))
        if drafter:
            drafting, verifying = _measure_drafts(runner, drafter)
            forward += drafting if drafter.is_model else 0  # whose graphs have their own memory
            sampling, draws = max(sampling, verifying), max(draws, drafter.max_tokens)
        sampling += sampling // 2  # the draws' graphs have their own memory too
        history = 32 * draws * limits.context  # penalties at full length
        forward += runner.images.encoder.peak_gpu_bytes() if runner.images else 0
        torch.cuda.empty_cache()

        free, total = torch.cuda.mem_get_info()
        taken = self._free_at_start - free + CUDA_CONTEXT
        allowed = min(free, int(total * self._settings.gpu_memory_utilization) - taken)
        return allowed // self._sharers - forward - sampling - history - GRAPH_RESERVE


def _in_units(size: int) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / 2**20:.0f} MiB"


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch has no type for it."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "CPUAllocator" in str(error)


def run_worst_steps(runner: Runner) -> None:
    """Between them, they launch every kernel."""
    _measure(runner, _worst_plan(runner.limits))
    if drafter := runner.drafter:
        _measure_drafts(runner, drafter)


def _measure_drafts(runner: Runner, drafter: Drafter) -> tuple[int, int]:
    plan = worst_drafting_plan(runner.limits, drafter)
    if drafter.lookahead:  # a head drafts from the step before
        _measure(runner, structs.replace(plan, drafts={}))
    return _measure(runner, plan)


def _measure(runner: Runner, plan: StepPlan) -> tuple[int, int]:
    """The bytes that a step's forward pass takes, and those that its sampling takes."""
    torch.cuda.empty_cache()
    resting = torch.cuda.memory_reserved()
    step = runner.forward(plan)
    forward = torch.cuda.memory_reserved() - resting
    torch.cuda.empty_cache()  # graphs keep the forward pass's memory to themselves
    draws = range(len(plan.sampled) * (1 + MAX_DRAFTS))
    runner.sample(step, dict.fromkeys(draws, b"\xff" * (runner.tokenizer_size // 8 + 1)))()
    return forward, torch.cuda.memory_reserved() - resting


def worst_drafting_plan(limits: Limits, drafter: Drafter) -> StepPlan:
    """The most drafts that a step can have, with the most for a draft model to catch up on."""
    count = min(limits.sequences, drafter.max_tokens // 2)
    depth = min(MAX_DRAFTS, drafter.max_tokens // count - 1, drafter.max_position - 1)
    plan = _worst_plan(Limits(limits.tokens - count * depth, count, drafter.max_position - depth))
    plan.drafts = {at: Drafts(depth, [0] * depth, end) for at, end in enumerate(plan.counts)}
    return plan


def _worst_plan(limits: Limits) -> StepPlan:
    """A full step in which every sequence uses every feature."""
    sampling = Sampling(
        temperature=1.0,
        top_p=0.5,
        repetition_penalty=1.1,
        logit_bias={0: 1.0},
        logprobs=MAX_TOP_LOGPROBS,
    )
    count = min(limits.sequences, limits.tokens)
    plan = StepPlan(sampled=list(range(count)), scored=[0], state_copies=[([0], [0])])
    longest = min(limits.context, limits.tokens - count + 1)
    for seq_index in range(count):
        rest = (
            len(share(limits.tokens - longest, count - 1, seq_index - 1)) if seq_index else longest
        )
        length = min(rest, limits.context)
        plan.admissions.append(Admission(seq_index, [0] * length, length, sampling, [0] * length))
        plan.seq_indices.append(seq_index)
        plan.starts.append(0)
        plan.counts.append(length)
    return plan
