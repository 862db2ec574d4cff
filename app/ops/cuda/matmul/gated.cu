// y = activation(x G') * (x U') for many rows of x, on Hopper. W holds G, and then U.
//
// A tile has 128 rows, 64 for each of two warp groups, and LINES lines of W: gates, and then their
// partners. WGMMA is the instruction for that many. Two more warps feed them, one W and one x.
//
// An SM can ask the L2 cache for only about 40 bytes a cycle. So programs work in pairs, on tiles
// with the same lines or the same rows, and each fetches half of those for both.

#include "stages.cuh"

constexpr int ROWS = 128, CHUNK = 64, MOST_SUMS = 128;
constexpr int PIECES = 8;  // of a tile's results; one is stored in each of the next's first steps

struct Plan {
    int rows, width;   // of y
    int shares_lines;  // a pair's tiles lie one above the other, and else side by side
    int down, across;  // pairs of tiles
    int band;          // pairs that go across together, so that their rows stay in the L2 cache
    int steps, stages;
    int is_large;      // W and y would push the band out of the cache
};

template <int LINES_, float ACTIVATION(float)>
struct Tiling {
    static constexpr int LINES = LINES_, COLUMNS = LINES / 2, SUMS = LINES / 2, WARPS = 8;
    static constexpr int X_BYTES = ROWS * LINE_BYTES, W_BYTES = LINES * LINE_BYTES;
    static constexpr int STAGE_BYTES = X_BYTES + W_BYTES;

    __device__ static float gated(u16 gate, u16 up) { return ACTIVATION(widen(gate)) * widen(up); }
};

// At an edge, a tile overlaps those before, and stores the same values again.
struct Work {
    int upper_row, lower_row, column;

    __device__ int row(int half) const { return half ? lower_row : upper_row; }
};

template <class T, class Do>
__device__ void for_each_tile(const Plan& plan, Do work_on) {
    const int in_band = plan.band * plan.across, rank = blockIdx.x % 2;
#pragma unroll 1
    for (int pair = blockIdx.x / 2; pair < plan.down * plan.across; pair += gridDim.x / 2) {
        const int first = pair / in_band * plan.band, place = pair % in_band;
        const int height = min(plan.band, plan.down - first);
        int down = first + place % height, across = place / height;
        if (plan.shares_lines) down = 2 * down + rank;
        else across = 2 * across + rank;
        const int last = plan.rows - ROWS / 2;
        work_on(Work{min(down * ROWS, last), min(down * ROWS + ROWS / 2, last),
                     min(across * T::COLUMNS, plan.width - T::COLUMNS)});
    }
}

#define COPY "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"

// Copies the part of each stage that starts `AT` bytes in. `first(work, half)` is a half's line.
template <class T, int AT, int BYTES, class First>
__device__ void fill(const Plan& plan, Stages<T> ring, const TensorMap& from, bool is_shared,
                     u64 policy, First first) {
    const int rank = blockIdx.x % 2;
    for_each_tile<T>(plan, [&](Work work) {
        const int own = first(work, rank), other = first(work, rank ^ 1);
#pragma unroll 1
        for (int input = 0; input < plan.steps * CHUNK; input += CHUNK, ring.advance()) {
            ring.await_emptied();
            ring.expect(BYTES);
            const u32 to = ring.data() + AT + rank * BYTES / 2, barrier = ring.filled();
            if (is_shared)
                asm volatile(COPY ".multicast::cluster.L2::cache_hint"
                             " [%0], [%1, {%2, %3}], [%4], %5, %6;"
                             :: "r"(to), "l"(&from), "r"(input), "r"(own), "r"(barrier),
                                "h"(u16(3)), "l"(policy) : "memory");
            else
                asm volatile(COPY ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;"
                             COPY ".L2::cache_hint [%6], [%1, {%2, %7}], [%4], %5;"
                             :: "r"(to), "l"(&from), "r"(input), "r"(own), "r"(barrier),
                                "l"(policy), "r"(to + (1 - 2 * rank) * BYTES / 2), "r"(other)
                             : "memory");
        }
    });
    // This program must outlast the other's last arrivals.
    for (int left = ring.count; left; --left, ring.advance()) ring.await_emptied();
}

__device__ void release_in_both(u32 barrier) {
    asm volatile("{ .reg .pred two; .reg .b32 theirs; setp.lt.u32 two, %1, 2;"
                 "@two mapa.shared::cluster.u32 theirs, %0, %1;"
                 "@two mbarrier.arrive.shared::cluster.b64 _, [theirs]; }"
                 :: "r"(barrier), "r"(threadIdx.x % 32) : "memory");
}

template <int SUMS>
__device__ void multiply(float (&sums)[SUMS], u64 values, u64 weights, int adds) {
    float unused[MOST_SUMS] = {};
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %130, 0;"
                 WGMMA ", %128, %129, adds, 1, 1, 0, 0; }"
                 : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48), SIXTEEN(64), SIXTEEN(80),
                   SIXTEEN(96), SIXTEEN(112)
                 : "l"(values), "l"(weights), "r"(adds));
}

// A tile's sums, rounded as they would have been stored. That frees the tensor cores at once.
// A thread has two rows, eight apart, and two of every eight columns.
template <class T>
struct Results {
    static constexpr int RUNS = T::COLUMNS / 16;
    const Plan& plan;
    u16 *y, *target;
    u32 pairs[T::SUMS / 2];

    __device__ void take(const float (&sums)[T::SUMS], Work work) {
        const int lane = threadIdx.x % 32;
        const int row = work.row(threadIdx.x / 128) + threadIdx.x / 32 % 4 * 16;
        target = y + u64(row + lane / 4) * plan.width + work.column + lane % 2 * 8 + (lane & 2) * 2;
#pragma unroll
        for (int at = 0; at < T::SUMS; at += 2) pairs[at / 2] = pack(sums[at], sums[at + 1]);
        pin(pairs);
    }

    __device__ u32 gated(int at) const {
        const u32 gates = pairs[at], ups = pairs[at + T::SUMS / 4];
        return pack(T::gated(gates, ups), T::gated(gates >> 16, ups >> 16));
    }

    // Neighbouring lanes trade, so that each stores four columns, and four lanes a whole sector.
    __device__ void store(int piece) const {
        const bool odd = threadIdx.x % 2;
#pragma unroll
        for (int run = piece * RUNS / PIECES; run < (piece + 1) * RUNS / PIECES; ++run) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const u32 first = gated(4 * run + half), second = gated(4 * run + 2 + half);
                const u32 traded = __shfl_xor_sync(~0u, odd ? first : second, 1);
                asm volatile("st.global.L2::cache_hint.v2.b32 [%0], {%1, %2}, %3;"
                             :: "l"(target + half * 8 * plan.width + run * 16),
                                "r"(odd ? traded : first), "r"(odd ? second : traded),
                                "l"(cache_policy(plan.is_large)));
            }
        }
    }
};

template <class T>
__device__ void multiply_tiles(const Plan& plan, Stages<T> ring, u16* y) {
    const int own_rows = uniform(threadIdx.x / 128) * T::X_BYTES / 2;
    float sums[T::SUMS] = {};
    Results<T> results{plan, y};
    bool has_results = false;
    u32 previous = 0;
    const auto start_step = [&](bool is_first) {
        const u64 values = describe(ring.data() + own_rows);
        const u64 weights = describe(ring.data() + T::X_BYTES);
        ring.await_filled();
        begin_sums();
#pragma unroll
        for (int at = 0; at < LINE_BYTES / 16; at += 2)
            multiply(sums, values + at, weights + at, at || !is_first);
        commit_sums();
        await_sums<1>();
        if (!is_first) release_in_both(previous);
        previous = ring.emptied();
        ring.advance();
    };
    for_each_tile<T>(plan, [&](Work work) {
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) {
            start_step(piece == 0);
            if (has_results) results.store(piece);
        }
#pragma unroll 1
        for (int step = PIECES; step < plan.steps; ++step) start_step(false);
        await_sums<0>(sums);
        release_in_both(previous);
        results.take(sums, work), has_results = true;
    });
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) results.store(piece);
}

template <class T>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(3 * 128, 1) gated_matmul(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, u16* y,
    const __grid_constant__ Plan plan
) {
    const Stages<T> ring = open_stages<T>(plan.stages, 2, 2 * T::WARPS);
    asm volatile("fence.mbarrier_init.release.cluster;"
                 "barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");

    if (uniform(threadIdx.x / 32) >= T::WARPS) {
        lower_registers<40>();
        if (threadIdx.x == 32 * T::WARPS) {  // W does not wait for the kernel that writes x
            const auto first = [&](Work work, int half) { return half * plan.width + work.column; };
            fill<T, T::X_BYTES, T::W_BYTES>(plan, ring, weight, plan.shares_lines,
                                            cache_policy(plan.is_large), first);
        } else if (threadIdx.x == 32 * T::WARPS + 32) {
            asm volatile("prefetch.tensormap [%0];" :: "l"(&x));
            await_inputs();
            const auto first = [](Work work, int half) { return work.row(half); };
            fill<T, 0, T::X_BYTES>(plan, ring, x, !plan.shares_lines, cache_policy(false), first);
        }
    } else {
        raise_registers<232>();
        multiply_tiles<T>(plan, ring, y);
    }
}
