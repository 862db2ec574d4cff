// y = x W' for a few rows of x, on Hopper. TYPE is "bf16" or "f16".
//
// One thread copies pieces of W and x into a ring in shared memory, and four warps multiply them.
// The copies of W start before the kernel that writes x has ended, which Triton cannot express.

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr int LINE_BYTES = 128;  // of shared memory: a chunk of 64 inputs from a row of W or x
constexpr int MULTIPLIERS = 128;

struct __align__(64) TensorMap { u64 opaque[16]; };

struct Layout {
    int rows, width;  // of y
    int gated;        // a tile's lines alternate between a gate and its partner
    int lines;        // of W in a tile, at most 64
    int chunks;       // in a stage of the ring: first those of W, then those of x
    int steps;        // stages to a tile
    int stages, stage_bytes;
};

struct Ring {
    const Layout& layout;
    u32 start;
    int slot = 0, lap = 0;

    __device__ u32 weights(int at) const { return start + at * layout.stage_bytes; }
    __device__ u32 values(int at) const {
        return weights(at) + layout.lines * layout.chunks * LINE_BYTES;
    }
    __device__ u32 filled(int at) const { return weights(layout.stages) + 16 * at; }
    __device__ u32 emptied(int at) const { return filled(at) + 8; }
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

__device__ void await_lap(u32 barrier, int lap) {
    asm volatile("{ .reg .pred done; AGAIN:"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }"
                 :: "r"(barrier), "r"(lap & 1) : "memory");
}

__device__ void release(u32 barrier) {
    if (threadIdx.x % 32 == 0)
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

__device__ void copy(const TensorMap& from, int row, int chunk, u32 to, u32 barrier, u64 policy) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {0, 0, %2, %3}], [%4], %5;"
                 :: "r"(to), "l"(&from), "r"(row), "r"(chunk), "r"(barrier), "l"(policy)
                 : "memory");
}

__device__ void feed(const TensorMap& x, const TensorMap& weight, Ring ring) {
    const Layout& layout = ring.layout;
    u64 read_once, read_often;  // without the hint, the weights arrive about a tenth slower
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(read_once));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(read_often));
    asm volatile("prefetch.tensormap [%0];" :: "l"(&x));
    const int columns = layout.lines >> layout.gated, head_start = min(layout.stages, layout.steps);
    const int bytes = (layout.lines + layout.rows) * layout.chunks * LINE_BYTES;
    const auto copy_values = [&](int step, int slot) {
        copy(x, 0, step * layout.chunks, ring.values(slot), ring.filled(slot), read_often);
    };
    int begun = 0;
    for (int first = blockIdx.x * columns; first < layout.width; first += gridDim.x * columns) {
        for (int step = 0; step < layout.steps; ++step, ring.advance()) {
            const u32 filled = ring.filled(ring.slot);
            if (ring.lap) await_lap(ring.emptied(ring.slot), ring.lap - 1);
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                         :: "r"(filled), "r"(bytes) : "memory");
            copy(weight, first, step * layout.chunks, ring.weights(ring.slot), filled, read_once);
            if (++begun > head_start) {
                copy_values(step, ring.slot);
            } else if (begun == head_start) {
                asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
                for (int at = 0; at < head_start; ++at) copy_values(at, at);
            }
        }
    }
}

// How the tensor cores find an operand: lines swizzled by 128 bytes, in groups of eight.
__device__ u64 describe(u32 address) {
    return u64(1) << 62 | u64(8 * LINE_BYTES / 16) << 32 | 1 << 16 | (address & 0x3FFFF) / 16;
}

// These always read 64 lines of W, and 8 or 16 of x. The surplus makes sums that nobody stores.
#define MULTIPLY(ROWS) "wgmma.mma_async.sync.aligned.m64n" #ROWS "k16.f32." TYPE "." TYPE

__device__ void multiply(float (&s)[4], u64 weights, u64 values) {
    asm volatile(MULTIPLY(8) " {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
                 : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3]) : "l"(weights), "l"(values));
}

__device__ void multiply(float (&s)[8], u64 weights, u64 values) {
    asm volatile(MULTIPLY(16) " {%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9, 1, 1, 1, 0, 0;"
                 : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3]), "+f"(s[4]), "+f"(s[5]),
                   "+f"(s[6]), "+f"(s[7])
                 : "l"(weights), "l"(values));
}

template <int CHUNKS, int SUMS>
__device__ void add_tile(float (&sums)[SUMS], Ring& ring) {
    const Layout& layout = ring.layout;
    u32 previous = 0;
#pragma unroll 1
    for (int step = 0; step < layout.steps; ++step, ring.advance()) {
        u64 weights = describe(ring.weights(ring.slot)), values = describe(ring.values(ring.slot));
        await_lap(ring.filled(ring.slot), ring.lap);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
#pragma unroll
            for (int at = 0; at < LINE_BYTES / 16; at += 2)
                multiply(sums, weights + at, values + at);
            weights += layout.lines * LINE_BYTES / 16, values += layout.rows * LINE_BYTES / 16;
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
        if (step) release(previous);
        previous = ring.emptied(ring.slot);
    }
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (float& sum : sums) asm volatile("" : "+f"(sum) :: "memory");  // not to be read sooner
    release(previous);
}

// `activation` holds the result for each 16-bit value. It and `bias` may be null.
template <int ROWS, int CHUNKS>
__global__ void __launch_bounds__(MULTIPLIERS + 32, 1) streamed_product(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight,
    const u16* __restrict__ bias, const float* __restrict__ activation, u16* __restrict__ y,
    const __grid_constant__ Layout layout
) {
    extern __shared__ __align__(1024) char shared[];
    Ring ring{layout, u32(__cvta_generic_to_shared(shared))};
    if (threadIdx.x < layout.stages)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; mbarrier.init.shared::cta.b64 [%1], 4;"
                     "fence.proxy.async.shared::cta;"
                     :: "r"(ring.filled(threadIdx.x)), "r"(ring.emptied(threadIdx.x)) : "memory");
    __syncthreads();
    if (__shfl_sync(~0u, threadIdx.x, 0) == MULTIPLIERS) {  // the compiler sees whole warps branch
        if (threadIdx.x == MULTIPLIERS) feed(x, weight, ring);
        return;
    }

    const int columns = layout.lines >> layout.gated, lane = threadIdx.x % 32;
    for (int first = blockIdx.x * columns; first < layout.width; first += gridDim.x * columns) {
        float sums[ROWS / 2] = {};
        add_tile<CHUNKS>(sums, ring);
#pragma unroll
        for (int at = 0; at < ROWS / 2; ++at) {
            const int line = threadIdx.x / 32 * 16 + at / 2 % 2 * 8 + lane / 4;
            const int row = at / 4 * 8 + lane % 4 * 2 + at % 2;
            const int column = first + (line >> layout.gated), is_partner = line & layout.gated;
            const bool live = line < layout.lines && column < layout.width && row < layout.rows;
            if (bias && live) sums[at] += widen(bias[is_partner * layout.width + column]);
            u16 bits = narrow(sums[at]);
            const float partner = widen(__shfl_down_sync(~0u, bits, 4));
            if (!live || is_partner) continue;
            if (activation) bits = narrow(activation[bits] * (layout.gated ? partner : 1.0f));
            y[row * layout.width + column] = bits;
        }
    }
}
