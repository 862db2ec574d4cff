// A warp group multiplies 64 lines of packed weights by many rows of x, on Hopper.
//
// W is the tensor cores' left operand, which may come from registers: 32 inputs of each line are
// unpacked while the 32 before are multiplied. x is the right operand, in shared memory.
// WGMMA is the instruction for ROWS rows, with the operands of its sums.

#include "packed.cuh"
#include "stages.cuh"

constexpr int MOST_SUMS = 96;

// With SPLIT, a program sums one segment of one tile.
template <int ROWS_, int GROUPS_, bool SPLIT_, int WORDS_, int RUNS_>
struct Tiling {
    static constexpr int ROWS = ROWS_, GROUPS = GROUPS_, WORDS = WORDS_, RUNS = RUNS_;
    static constexpr bool SPLIT = SPLIT_;
    static constexpr int LINES = 64 * GROUPS, SUMS = ROWS / 2, WARPS = 4 * GROUPS;
    // A stage holds one chunk: two panels of x, the cells, and the factors.
    static constexpr int PANEL_BYTES = ROWS * LINE_BYTES, CELLS_AT = 2 * PANEL_BYTES;
    static constexpr int FACTORS_AT = CELLS_AT + WORDS * LINES * CELL_BYTES;
    static constexpr int END = FACTORS_AT + LINES * RUNS * 4;
    static constexpr int STAGE_BYTES = (END + 1023) / 1024 * 1024;
};

template <int SUMS>
__device__ void multiply(float (&sums)[SUMS], const Words<4> (&weights)[2], int at, u64 values,
                         int adds) {
    static_assert(SUMS <= MOST_SUMS);
    float unused[MOST_SUMS] = {};
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %101, 0;"
                 WGMMA ", {%96, %97, %98, %99}, %100, adds, 1, 1, 0; }"
                 : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48), SIXTEEN(64), SIXTEEN(80)
                 : "r"(weights[0].at[at]), "r"(weights[1].at[at]), "r"(weights[0].at[at + 1]),
                   "r"(weights[1].at[at + 1]), "l"(values), "r"(adds));
}

// Overwrites `sums`. `lines` are the thread's two in the tile.
template <class T>
__device__ void sum_segment(float (&sums)[T::SUMS], Stages<T>& ring, int segment, int segments,
                            int chunks, const int (&lines)[2]) {
    u32 previous = 0;
    int chunk = segment;
#pragma unroll 1
    do {
        const u32 stage = ring.data();
        ring.await_filled();
        Words<4> cells[2][T::WORDS];
        Words<T::RUNS> factors[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int line = lines[half];
#pragma unroll
            for (int word = 0; word < T::WORDS; ++word) {
                const int offset = (word * T::LINES + line) * CELL_BYTES + threadIdx.x % 4 * 16;
                cells[half][word] = in_shared<Words<4>>(stage + T::CELLS_AT + offset);
            }
            factors[half] = in_shared<Words<T::RUNS>>(stage + T::FACTORS_AT + line * T::RUNS * 4);
        }
        const u64 values = describe(stage);
#pragma unroll
        for (int cell = 0; cell < 4; ++cell) {
            await_sums<1>();
            if (cell == 1 && chunk != segment) release(previous);
            Words<4> weights[2];
#pragma unroll
            for (int half = 0; half < 2; ++half)
                weights[half] = unpack(cells[half][0].at[cell], cells[half][T::WORDS - 1].at[cell],
                                       factors[half].at[cell * T::RUNS / 4]);
            const int offset = (cell / 2 * T::PANEL_BYTES + cell % 2 * 64) / 16;
            begin_sums();
            multiply(sums, weights, 0, values + offset, cell || chunk != segment);
            multiply(sums, weights, 2, values + offset + 2, true);
            commit_sums();
        }
        previous = ring.emptied();
        ring.advance();
    } while ((chunk += segments) < chunks);
    await_sums<0>(sums);
    release(previous);
}

// From a line and two rows in each thread, to a row and two lines.
__device__ u32 transposed(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// Which of its warp's 16 lines a thread sums. They end up as neighbours, or as gate and partner.
__device__ int own_line(int half, bool gated) {
    const int quad = threadIdx.x % 32 / 4;
    return gated ? quad + half * GROUP : quad / 2 * 4 + quad % 2 + half * 2;
}
