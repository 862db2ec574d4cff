// y = x W' for a few rows of x, on Hopper. One warp group multiplies tiles of up to 64 lines.

#include "ring.cuh"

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
        begin_sums();
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
#pragma unroll
            for (int at = 0; at < LINE_BYTES / 16; at += 2)
                multiply(sums, weights + at, values + at);
            weights += layout.lines * LINE_BYTES / 16, values += layout.rows * LINE_BYTES / 16;
        }
        commit_sums();
        await_sums<1>();
        if (step) release(previous);
        previous = ring.emptied(ring.slot);
    }
    await_sums<0>(sums);
    release(previous);
}

// `activation` holds the result for each 16-bit value. It and `bias` may be null.
template <int ROWS, int CHUNKS>
__global__ void __launch_bounds__(128 + 32, 1) streamed_matmul(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight,
    const u16* __restrict__ bias, const float* __restrict__ activation, u16* __restrict__ y,
    const __grid_constant__ Layout layout
) {
    Ring ring = open_ring(layout);
    const auto copy_weights = [&](int first, int step, u32 to, u32 barrier, u64 policy) {
        copy(weight, first, step * CHUNKS, to, barrier, policy);
    };
    if (feeds(x, ring, copy_weights)) return;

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
