// y = x W' for a few rows of x and a packed W, on Hopper.
//
// A program has one tile, and a stage holds 128 inputs for each segment. A warp sums one segment of
// 16 lines, so the segments of an output meet in shared memory.

#include "packed.cuh"

// Adds 32 inputs of 16 lines, for eight rows. Each lane gives the address of eight values.
__device__ void multiply(float (&s)[4], const Words<4> (&weights)[2], u32 address) {
    u32 values[4];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(values[0]), "=r"(values[1]), "=r"(values[2]), "=r"(values[3])
                 : "r"(address) : "memory");
#pragma unroll
    for (int at = 0; at < 4; at += 2)
        asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32"
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3])
            : "r"(weights[0].at[at]), "r"(weights[1].at[at]), "r"(weights[0].at[at + 1]),
              "r"(weights[1].at[at + 1]), "r"(values[at]), "r"(values[at + 1]));
}

// Hides how a value was worked out, or the compiler would work it out again at every step.
__device__ int kept(int value) { return __shfl_xor_sync(~0u, __shfl_xor_sync(~0u, value, 1), 1); }

// Where a stage's factors lie, after its values.
__device__ int factors_at(const Layout& layout) {
    return layout.values_at + layout.chunks * layout.rows * LINE_BYTES;
}

template <int EIGHTS, int WORDS, int RUNS>
__device__ void add_segment(float (&sums)[EIGHTS][4], Ring& ring, int segment, int line) {
    const Layout& layout = ring.layout;
    const int lane = threadIdx.x % 32, word_bytes = layout.lines * CELL_BYTES;
    const int own_cells = kept(segment * WORDS * word_bytes + line * CELL_BYTES + lane % 4 * 16);
    const int own_factors = kept(factors_at(layout) + (segment * layout.lines + line) * RUNS * 4);
    int own_values[EIGHTS][4];
#pragma unroll
    for (int at = 0; at < EIGHTS * 4; ++at) {
        const int cell = at % 4, row = min(at / 4 * 8 + lane % 8, layout.rows - 1);
        const int source = (2 * segment + cell / 2) * layout.rows + row;
        const int swizzled = (cell % 2 * 4 + lane / 8) ^ source % 8;
        own_values[at / 4][cell] = kept(layout.values_at + source * LINE_BYTES + swizzled * 16);
    }
#pragma unroll 1
    for (int step = 0; step < layout.steps; ++step, ring.advance()) {
        const u32 stage = ring.weights(ring.slot);
        await_lap(ring.filled(ring.slot), ring.lap);
        Words<4> cells[2][WORDS];
        Words<RUNS> factors[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
#pragma unroll
            for (int word = 0; word < WORDS; ++word) {
                const int offset = half * GROUP * CELL_BYTES + word * word_bytes;
                cells[half][word] = in_shared<Words<4>>(stage + own_cells + offset);
            }
            factors[half] = in_shared<Words<RUNS>>(stage + own_factors + half * GROUP * RUNS * 4);
        }
#pragma unroll
        for (int cell = 0; cell < 4; ++cell) {
            Words<4> weights[2];
#pragma unroll
            for (int half = 0; half < 2; ++half)
                weights[half] = unpack(cells[half][0].at[cell], cells[half][WORDS - 1].at[cell],
                                       factors[half].at[cell * RUNS / 4]);
#pragma unroll
            for (int eight = 0; eight < EIGHTS; ++eight)
                multiply(sums[eight], weights, stage + own_values[eight][cell]);
        }
        release(ring.emptied(ring.slot));
    }
}

// `activation` holds the result for each 16-bit value. It and `bias` may be null.
template <int ROWS, int WORDS, int RUNS>
__global__ void __launch_bounds__(1024, 1) streamed_packed_matmul(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap cells,
    const __grid_constant__ TensorMap factors, const u16* __restrict__ bias,
    const float* __restrict__ activation, u16* __restrict__ y, const __grid_constant__ Layout layout
) {
    const int multipliers = blockDim.x - 32, segments = layout.chunks / 2;
    Ring ring = open_ring(layout);
    const auto copy_weights = [&](int first, int step, u32 to, u32 barrier, u64 policy) {
        copy(cells, first / GROUP, step * segments * WORDS, to, barrier, policy);
        copy(factors, first / GROUP, step * segments, to + factors_at(layout), barrier, policy);
    };
    if (feeds(x, ring, copy_weights)) return;

    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int segment = warp % segments, own_line = warp / segments * 2 * GROUP + lane / 4;
    float sums[ROWS / 8][4] = {};
    add_segment<ROWS / 8, WORDS, RUNS>(sums, ring, segment, own_line);

    float* parts = &in_shared<float>(ring.end());
    const auto part = [&](int of_segment, int row, int line) -> float& {
        return parts[(of_segment * layout.rows + row) * layout.lines + line];
    };
#pragma unroll
    for (int at = 0; at < ROWS / 2; ++at) {
        const int row = at / 4 * 8 + lane % 4 * 2 + at % 2, line = own_line + at / 2 % 2 * GROUP;
        if (row < layout.rows) part(segment, row, line) = sums[at / 4][at % 4];
    }
    asm volatile("bar.sync 1, %0;" :: "r"(multipliers) : "memory");

    const int columns = layout.lines >> layout.gated;
    for (int at = threadIdx.x; at < layout.rows * columns; at += multipliers) {
        const int row = at / columns, place = at % columns, column = blockIdx.x * columns + place;
        if (column >= layout.width) continue;
        const auto total = [&](int is_partner) {
            const int line = place + (place / GROUP * layout.gated + is_partner) * GROUP;
            float sum = 0;
            for (int each = 0; each < segments; ++each) sum += part(each, row, line);
            return narrow(bias ? sum + widen(bias[is_partner * layout.width + column]) : sum);
        };
        u16 bits = total(0);
        if (activation) bits = narrow(activation[bits] * (layout.gated ? widen(total(1)) : 1.0f));
        y[row * layout.width + column] = bits;
    }
}
