// y = x W' for many rows of x and a packed W, on Hopper.
//
// After the warps that multiply come two that feed them: one copies W, and the other x.

#include "tile.cuh"

struct Plan {
    int rows, width;  // of y
    int gated;        // by SiLU. A tile's lines are gates and their partners, a group at a time
    int tile_rows, row_tiles, line_tiles;
    int band;         // row tiles that go through all of W together, and so stay in the L2 cache
    int chunks, segments;
    int stages;
};

// Where registers are short, the feeders are a whole warp group, which gives its own away.
template <class T>
struct Budget {
    static constexpr bool LENDS = T::SUMS * (T::SPLIT ? 1 : 2) > 32 * (5 - T::GROUPS);
    static constexpr int THREADS = 32 * T::WARPS + (LENDS ? 128 : 64);
    static constexpr int AT_LAUNCH = 65536 / THREADS / 8 * 8, FEEDING = 24;
    static constexpr int MULTIPLYING = (AT_LAUNCH + (AT_LAUNCH - FEEDING) / T::GROUPS) / 8 * 8;
};

struct Work { int row, column, segment, end_segment; };

template <class T, class Do>
__device__ void for_each_tile(const Plan& plan, Do work_on) {
    const int parts = T::SPLIT ? plan.segments : 1, in_band = plan.band * plan.line_tiles;
    const int tiles = plan.row_tiles * plan.line_tiles, segment = blockIdx.x % parts;
#pragma unroll 1
    for (int tile = blockIdx.x / parts; tile < tiles; tile += gridDim.x) {
        const int first = tile / in_band * plan.band, place = tile % in_band;
        const int height = min(plan.band, plan.row_tiles - first);
        // The last tile overlaps the one before, since copies from beyond x are slow.
        const int row = min((first + place % height) * plan.tile_rows, plan.rows - plan.tile_rows);
        const int column = place / height * (T::LINES >> plan.gated);
        work_on(Work{row, column, segment, T::SPLIT ? segment + 1 : plan.segments});
        if (T::SPLIT) break;
    }
}

// `copy_chunk(work, chunk, address, barrier)` starts copies of `bytes` in all.
template <class T, class CopyChunk>
__device__ void fill(const Plan& plan, Stages<T> ring, int bytes, CopyChunk copy_chunk) {
    for_each_tile<T>(plan, [&](Work work) {
#pragma unroll 1
        for (int segment = work.segment; segment < work.end_segment; ++segment) {
#pragma unroll 1
            for (int chunk = segment; chunk < plan.chunks; chunk += plan.segments, ring.advance()) {
                ring.await_emptied();
                ring.expect(bytes);
                copy_chunk(work, chunk, ring.data(), ring.filled());
            }
        }
    });
}

// Stores the sums of a warp's 16 lines, eight rows at a time.
template <bool GATED>
struct Output {
    u16* target;
    int width, rows_left;
    float biases[2];

    __device__ Output(const Plan& plan, Work work, int line, const u16* bias, u16* y) {
        const int lane = threadIdx.x % 32, column = work.column + (line >> GATED);
        width = plan.width, rows_left = column < width ? plan.tile_rows - lane / 4 : 0;
        target = y + u64(work.row + lane / 4) * width + column + lane % 4 * (GATED ? 2 : 4);
#pragma unroll
        for (int half = 0; half < 2; ++half) {  // -0 changes no sum
            const int place = GATED ? half * width + lane / 4 : own_line(half, false);
            biases[half] = bias && column < width ? widen(__ldg(bias + column + place)) : -0.0f;
        }
    }

    __device__ void store(int row, float4 sums) const {
        const u32 first = pack(sums.x + biases[0], sums.y + biases[0]);
        const u32 second = pack(sums.z + biases[1], sums.w + biases[1]);
        if (GATED) {
            const float low = silu(widen(first)) * widen(second);
            const u32 pair = transposed(pack(low, silu(widen(first >> 16)) * widen(second >> 16)));
            if (row < rows_left) *reinterpret_cast<u32*>(target + row * width) = pair;
        } else {
            const uint2 four{transposed(first), transposed(second)};
            if (row < rows_left) *reinterpret_cast<uint2*>(target + row * width) = four;
        }
    }
};

__device__ float4 four_of(const float* sums) { return {sums[0], sums[1], sums[2], sums[3]}; }

struct Meetings { float4* parts; u32* arrivals; };

// A warp counts once as it arrives and once as it leaves, which brings the counter back to zero.
__device__ void meet(u32* counter, int warps) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) {
        asm volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"(counter) : "memory");
        int arrived;
        do {
            asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                         : "=r"(arrived) : "l"(counter) : "memory");
        } while (arrived < warps);
        atomicInc(counter, 2 * warps - 1);
    }
    __syncwarp();
}

// The warps with the segments of the same lines wait for each other, and each adds up a share of
// the pieces, which are eight rows each. There are 2, 4 or 8 segments.
template <class T, bool GATED>
__device__ void add_segments(const float (&sums)[T::SUMS], const Plan& plan, int segment,
                             const Output<GATED>& output, Meetings meetings) {
    constexpr int PIECES = T::ROWS / 8, LOADS = (PIECES + 7) / 8 * 8;
    const int meeting = blockIdx.x / plan.segments * T::WARPS + threadIdx.x / 32;
    const int last = plan.segments - 1;
    float4* parts = meetings.parts + meeting * plan.segments * PIECES * 32 + threadIdx.x % 32;
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece)
        __stcg(parts + (segment * PIECES + piece) * 32, four_of(sums + piece * 4));
    meet(meetings.arrivals + meeting, plan.segments);
    float4 loaded[LOADS], total = {};
#pragma unroll
    for (int at = 0; at < LOADS; ++at) {
        const int piece = min((at & ~last) + segment, PIECES - 1);
        loaded[at] = __ldcg(parts + ((at & last) * PIECES + piece) * 32);
    }
#pragma unroll
    for (int at = 0; at < LOADS; ++at) {
        const float4 part = loaded[at];
        total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
        if (at % 2 == 0 || (at & last) != last) continue;
        const int piece = (at & ~last) + segment;
        if (piece < PIECES) output.store(piece * 8, total);
        total = {};
    }
}

template <class T, bool GATED>
__device__ void finish(const float (&sums)[T::SUMS], const Plan& plan, Work work,
                       const Output<GATED>& output, Meetings meetings) {
    if constexpr (T::SPLIT) {
        add_segments<T>(sums, plan, work.segment, output, meetings);
    } else {
#pragma unroll
        for (int row = 0; row < T::ROWS; row += 8) output.store(row, four_of(sums + row / 2));
    }
}

// `bias` may be null. `parts` and `arrivals` are for SPLIT.
template <class T>
__global__ void __launch_bounds__(Budget<T>::THREADS, 1) tiled_packed_matmul(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap cells,
    const __grid_constant__ TensorMap factors, const u16* bias, u16* y, float4* parts,
    u32* arrivals, const __grid_constant__ Plan plan
) {
    using B = Budget<T>;
    Stages<T> ring = open_stages<T>(plan.stages, 2);
    __syncthreads();

    const int warp = uniform(threadIdx.x / 32);
    if (warp >= T::WARPS) {
        if constexpr (B::LENDS) lower_registers<B::FEEDING>();
        u64 policy = cache_policy(false);
        if (threadIdx.x == 32 * T::WARPS) {  // W does not wait for the kernel that writes x
            if (plan.row_tiles == 1) policy = cache_policy(true);
            fill(plan, ring, T::END - T::CELLS_AT, [&](Work work, int chunk, u32 to, u32 barrier) {
                const int group = work.column / GROUP;
                copy(cells, group, chunk * T::WORDS, to + T::CELLS_AT, barrier, policy);
                copy(factors, group, chunk, to + T::FACTORS_AT, barrier, policy);
            });
        } else if (threadIdx.x == 32 * T::WARPS + 32) {
            asm volatile("prefetch.tensormap [%0];" :: "l"(&x));
            await_inputs();
            const int bytes = 2 * plan.tile_rows * LINE_BYTES;
            fill(plan, ring, bytes, [&](Work work, int chunk, u32 to, u32 barrier) {
                copy(x, work.row, 2 * chunk, to, barrier, policy);
                copy(x, work.row, 2 * chunk + 1, to + T::PANEL_BYTES, barrier, policy);
            });
        }
    } else {
        if constexpr (B::LENDS) raise_registers<B::MULTIPLYING>();
        const int line = warp * 16;
        const int lines[2] = {line + own_line(0, plan.gated), line + own_line(1, plan.gated)};
        const Meetings meetings{parts, arrivals};
        float sums[T::SUMS] = {};
        for_each_tile<T>(plan, [&](Work work) {
            float totals[T::SUMS] = {};
#pragma unroll 1
            for (int segment = work.segment; segment < work.end_segment; ++segment) {
                sum_segment<T>(sums, ring, segment, plan.segments, plan.chunks, lines);
                if constexpr (T::SPLIT) {
                    break;
                } else {
#pragma unroll
                    for (int at = 0; at < T::SUMS; ++at) totals[at] += sums[at];
                }
            }
            const auto& own = T::SPLIT ? sums : totals;
            if (plan.gated)
                finish<T>(own, plan, work, Output<true>(plan, work, line, bias, y), meetings);
            else
                finish<T>(own, plan, work, Output<false>(plan, work, line, bias, y), meetings);
        });
    }
}
