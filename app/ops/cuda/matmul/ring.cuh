// What the streamed matmuls share.
//
// One thread copies pieces of W and x into a ring in shared memory, and other warps multiply them.
// The copies of W start before the kernel that writes x has ended, which Triton cannot express.

#pragma once

#include "hopper.cuh"

constexpr int LINE_BYTES = 128;  // of shared memory: a chunk of 64 inputs from a row of W or x

struct Layout {
    int rows, width;  // of y
    int gated;        // a tile's lines are gates and their partners, in turn
    int lines;        // of W in a tile
    int chunks;       // in a stage of the ring
    int steps;        // stages to a tile
    int stages;
    int head_start;   // stages of W that are copied before x exists
    int stage_bytes, filled_bytes;
    int values_at;    // in a stage, which starts with W
};

struct Ring {
    const Layout& layout;
    u32 start;
    int slot = 0, lap = 0;

    __device__ u32 weights(int at) const { return start + at * layout.stage_bytes; }
    __device__ u32 values(int at) const { return weights(at) + layout.values_at; }
    __device__ u32 filled(int at) const { return weights(layout.stages) + 16 * at; }
    __device__ u32 emptied(int at) const { return filled(at) + 8; }
    __device__ u32 end() const { return filled(layout.stages); }
    __device__ void advance() {
        if (++slot == layout.stages) slot = 0, ++lap;
    }
};

__device__ float widen(u16 bits) {
    float value;
    asm("cvt.f32." TYPE " %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ u16 narrow(float value) {
    u16 bits;
    asm("cvt.rn." TYPE ".f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// How the tensor cores find an operand: lines swizzled by 128 bytes, in groups of eight.
__device__ u64 describe(u32 address) {
    return u64(1) << 62 | u64(8 * LINE_BYTES / 16) << 32 | 1 << 16 | (address & 0x3FFFF) / 16;
}

__device__ Ring open_ring(const Layout& layout) {
    extern __shared__ __align__(1024) char shared[];
    Ring ring{layout, u32(__cvta_generic_to_shared(shared))};
    if (threadIdx.x < layout.stages)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;"
                     "mbarrier.init.shared::cta.b64 [%1], %2; fence.proxy.async.shared::cta;"
                     :: "r"(ring.filled(threadIdx.x)), "r"(ring.emptied(threadIdx.x)),
                        "r"(blockDim.x / 32 - 1) : "memory");
    __syncthreads();
    return ring;
}

__device__ void await_lap(u32 barrier, int lap) { await_phase(barrier, lap & 1); }

__device__ void release(u32 barrier) {
    if (threadIdx.x % 32 == 0)
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// What passes through is the first to leave the L2 cache.
__device__ u64 cache_policy(bool passes_through) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    if (passes_through) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

__device__ void copy(const TensorMap& from, int row, int chunk, u32 to, u32 barrier, u64 policy) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {0, 0, %2, %3}], [%4], %5;"
                 :: "r"(to), "l"(&from), "r"(row), "r"(chunk), "r"(barrier), "l"(policy)
                 : "memory");
}

// `copy_weights(first column, step, address, barrier, policy)` starts the copies for one stage.
template <class CopyWeights>
__device__ void feed(const TensorMap& x, Ring ring, CopyWeights copy_weights) {
    const Layout& layout = ring.layout;
    // Without the hint, the weights arrive about a tenth slower.
    const u64 read_once = cache_policy(true), read_often = cache_policy(false);
    asm volatile("prefetch.tensormap [%0];" :: "l"(&x));
    const int columns = layout.lines >> layout.gated;
    const auto copy_values = [&](int step, int slot) {
        copy(x, 0, step * layout.chunks, ring.values(slot), ring.filled(slot), read_often);
    };
    int begun = 0;
    for (int first = blockIdx.x * columns; first < layout.width; first += gridDim.x * columns) {
        for (int step = 0; step < layout.steps; ++step, ring.advance()) {
            const u32 filled = ring.filled(ring.slot);
            if (ring.lap) await_lap(ring.emptied(ring.slot), ring.lap - 1);
            expect_bytes(filled, layout.filled_bytes);
            copy_weights(first, step, ring.weights(ring.slot), filled, read_once);
            if (++begun > layout.head_start) {
                copy_values(step, ring.slot);
            } else if (begun == layout.head_start) {
                await_inputs();
                for (int at = 0; at < layout.head_start; ++at) copy_values(at, at);
            }
        }
    }
}

// The last warp feeds the ring, and gets true when it is done.
template <class CopyWeights>
__device__ bool feeds(const TensorMap& x, const Ring& ring, CopyWeights copy_weights) {
    const int feeder = blockDim.x - 32;
    if (uniform(threadIdx.x) != feeder) return false;
    if (threadIdx.x == feeder) feed(x, ring, copy_weights);
    return true;
}
