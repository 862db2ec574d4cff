// One matmul of every expert, for packed weights on Hopper. The sums are those of grouped.py.
//
// A job is a tile of one expert's pairs and lines. The last warp group gathers the pairs' rows of x.

#include "tile.cuh"

struct Plan {
    int experts, count_stride;
    int tokens, pairs_per_row;
    int height, chunks;  // of an expert's stored matrix
    int x_width, y_width;
    int gated;           // lines are gates and their partners, a group at a time
    int stages;
    float limit, slope, shift;  // of a clamped SwiGLU. SiLU has infinity, 1 and -0
};

struct Job {
    int expert, line;
    const int* pairs;
    int count;  // of pairs from there on
};

// For each expert: its pairs, and the tiles of pairs up to its last.
struct Load { int pairs, tiles_end; };

template <class T>
__device__ void list_loads(const Plan& plan, const int* counts, Load* loads) {
    for (int expert = threadIdx.x; expert < plan.experts + 32; expert += blockDim.x)
        loads[expert].pairs = expert < plan.experts ? __ldcg(counts + expert * plan.count_stride) : 0;
    __syncthreads();
    for (int first = 0, before = 0; threadIdx.x < 32 && first < plan.experts + 32; first += 32) {
        const int expert = min(first + int(threadIdx.x), plan.experts + 31);
        int tiles = (loads[expert].pairs + T::ROWS - 1) / T::ROWS;
#pragma unroll
        for (int step = 1; step < 32; step *= 2) {
            const int lower = __shfl_up_sync(~0u, tiles, step);
            if (threadIdx.x >= step) tiles += lower;
        }
        loads[expert].tiles_end = before + tiles;
        before += __shfl_sync(~0u, tiles, 31);
    }
    __syncthreads();
}

// Neighbouring programs take the same weights, and so find them in the cache.
template <class T, class Do>
__device__ void for_each_job(const Plan& plan, const Load* loads, const int* pairs, Do work_on) {
    const int columns = (plan.height + T::LINES - 1) / T::LINES;
    const int jobs = uniform(loads[plan.experts].tiles_end * columns);
    int expert = 0;
#pragma unroll 1
    for (int job = blockIdx.x; job < jobs; job += gridDim.x) {
        for (int passed = 32; passed == 32; expert += passed) {
            const int end = loads[expert + threadIdx.x % 32].tiles_end * columns;
            passed = __popc(__ballot_sync(~0u, end <= job));
        }
        const Load load = loads[expert];
        const int tiles = (load.pairs + T::ROWS - 1) / T::ROWS;
        const int place = job - (load.tiles_end - tiles) * columns, row = place % tiles * T::ROWS;
        const int* first = pairs + expert * plan.tokens + row;
        work_on(Job{expert, place / tiles * T::LINES, first, load.pairs - row});
    }
}

__device__ void copy_bytes(const void* from, u32 to, int bytes, u32 barrier, u64 policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;"
                 :: "r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
}

// Sixteen threads copy a row's chunk, swizzled as the tensor cores expect. One also copies W.
template <class T>
__device__ void gather(const Plan& plan, Stages<T>& ring, Job job, const u16* x, const char* cells,
                       const u32* factors) {
    const int row = threadIdx.x % 128 / 16, piece = threadIdx.x % 16;
    const int place = piece / 8 * T::PANEL_BYTES + row * LINE_BYTES + (piece % 8 ^ row) * 16;
    const int lines = min(T::LINES, plan.height - job.line);
    int sources[T::ROWS / 8];
#pragma unroll
    for (int at = 0; at < T::ROWS / 8; ++at)
        sources[at] = 8 * at + row < job.count ? __ldcg(job.pairs + 8 * at + row) : -1;
#pragma unroll
    for (int& source : sources) source = source < 0 ? -1 : int(u32(source) / plan.pairs_per_row);
    const u64 policy = cache_policy(T::ROWS <= 64);
#pragma unroll 1
    for (int chunk = 0; chunk < plan.chunks; ++chunk, ring.advance()) {
        ring.await_emptied();
        if (threadIdx.x % 128 == 0) {
            const u64 layer = job.expert * plan.chunks + chunk;
            ring.expect(lines * (T::WORDS * CELL_BYTES + T::RUNS * 4));
#pragma unroll
            for (int word = 0; word < T::WORDS; ++word) {
                const u64 first = (layer * T::WORDS + word) * plan.height + job.line;
                const u32 to = ring.data() + T::CELLS_AT + word * T::LINES * CELL_BYTES;
                copy_bytes(cells + first * CELL_BYTES, to, lines * CELL_BYTES, ring.filled(), policy);
            }
            copy_bytes(factors + (layer * plan.height + job.line) * T::RUNS,
                       ring.data() + T::FACTORS_AT, lines * T::RUNS * 4, ring.filled(), policy);
        }
        const int input = chunk * 128 + piece * 8, bytes = input < plan.x_width ? 16 : 0;
        const u16* first = x + (bytes ? input : 0);
#pragma unroll
        for (int at = 0; at < T::ROWS / 8; ++at)
            if (sources[at] >= 0)
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                             :: "r"(ring.data() + place + at * 8 * LINE_BYTES),
                                "l"(first + u64(u32(sources[at])) * u32(plan.x_width)), "r"(bytes)
                             : "memory");
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                     :: "r"(ring.filled()) : "memory");
    }
}

// The instructions that Triton gives `_gated`.
__device__ float swiglu(const Plan& plan, float gate, float up) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(plan.limit));
    asm("min.NaN.f32 %0, %0, %1; max.NaN.f32 %0, %0, %2;"
        : "+f"(up) : "f"(plan.limit), "f"(-plan.limit));
    return gate * sigmoid(gate * plan.slope) * (up + plan.shift);
}

template <class T>
__device__ void multiply_tile(const Plan& plan, Stages<T>& ring, Job job, const u16* bias, u16* y) {
    const int lane = threadIdx.x % 32, quad = lane / 4, line = threadIdx.x / 32 * 16;
    const int lines[2] = {line + own_line(0, plan.gated), line + own_line(1, plan.gated)};
    const int column = (job.line + line) >> plan.gated;
    const int first_line = job.expert * plan.height + job.line;
    const bool inside = column < plan.y_width;
    int targets[T::ROWS / 8];
    u16 stored_biases[2];
#pragma unroll
    for (int at = 0; at < T::ROWS / 8; ++at)
        targets[at] = inside && 8 * at + quad < job.count ? __ldcg(job.pairs + 8 * at + quad) : -1;
#pragma unroll
    for (int half = 0; half < 2; ++half)  // -0 changes no sum
        stored_biases[half] = bias && inside ? __ldg(bias + first_line + lines[half]) : 0x8000;

    float sums[T::SUMS] = {};
    sum_segment<T>(sums, ring, 0, 1, plan.chunks, lines);

    const float biases[2] = {widen(stored_biases[0]), widen(stored_biases[1])};
#pragma unroll
    for (int at = 0; at < T::SUMS; ++at) sums[at] += biases[at / 2 % 2];
    const auto start = [&](int at) { return y + u64(targets[at]) * plan.y_width + column; };
    if (plan.gated) {
#pragma unroll
        for (int at = 0; at < T::ROWS / 8; ++at) {
            const float* four = sums + 4 * at;
            const float low = swiglu(plan, four[0], four[2]), high = swiglu(plan, four[1], four[3]);
            const u32 bits = transposed(pack(low, high));
            if (targets[at] >= 0) reinterpret_cast<u32*>(start(at))[lane % 4] = bits;
        }
    } else {
#pragma unroll
        for (int at = 0; at < T::ROWS / 8; ++at) {
            const u32 first = pack(sums[4 * at], sums[4 * at + 1]);
            const u32 second = pack(sums[4 * at + 2], sums[4 * at + 3]);
            const uint2 bits{transposed(first), transposed(second)};
            if (targets[at] >= 0) reinterpret_cast<uint2*>(start(at))[lane % 4] = bits;
        }
    }
}

// `bias` may be null.
template <class T>
__global__ void __launch_bounds__(32 * T::WARPS + 128, 1) grouped_packed_matmul(
    const u16* x, const char* cells, const u32* factors, const u16* bias, u16* y, const int* counts,
    const int* pairs, const __grid_constant__ Plan plan
) {
    // Each thread that gathers arrives once, and one of them again for W.
    Stages<T> ring = open_stages<T>(plan.stages, 128 + 1);
    Load* loads = &in_shared<Load>(ring.start + BARRIER_BYTES + plan.stages * T::STAGE_BYTES);
    await_inputs();
    list_loads<T>(plan, counts, loads);
    if (u32(uniform(threadIdx.x / 32)) >= T::WARPS) {
        for_each_job<T>(plan, loads, pairs,
                        [&](Job job) { gather<T>(plan, ring, job, x, cells, factors); });
        await_copies();
    } else {
        for_each_job<T>(plan, loads, pairs,
                        [&](Job job) { multiply_tile<T>(plan, ring, job, bias, y); });
    }
}
