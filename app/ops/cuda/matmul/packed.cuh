// What the kernels for packed weights share. UNPACK is the PTX from unpack.py.

#include "ring.cuh"

constexpr int GROUP = 8;        // lines that lie together: a group of gates, then their partners
constexpr int CELL_BYTES = 64;  // one word of a line's 16 cells

template <int COUNT>
struct __align__(4 * COUNT) Words { u32 at[COUNT]; };

template <class T>
__device__ T& in_shared(u32 address) { return *static_cast<T*>(__cvta_shared_to_generic(address)); }

__device__ Words<4> unpack(u32 first, u32 second, u32 factors) {
    u16 w[8];
    asm(UNPACK : "=h"(w[0]), "=h"(w[1]), "=h"(w[2]), "=h"(w[3]), "=h"(w[4]), "=h"(w[5]),
                 "=h"(w[6]), "=h"(w[7])
               : "r"(first), "r"(second), "r"(factors));
    Words<4> pairs;
#pragma unroll
    for (int at = 0; at < 4; ++at)
        asm("mov.b32 %0, {%1, %2};" : "=r"(pairs.at[at]) : "h"(w[2 * at]), "h"(w[2 * at + 1]));
    return pairs;
}
