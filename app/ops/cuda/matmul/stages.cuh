// What the matmuls of many rows share: their ring, their sums and their activations.

#include "ring.cuh"

constexpr int BARRIER_BYTES = 1024;

template <class T>
struct Stages {
    u32 start;
    int count, slot = 0, lap = 0;

    __device__ u32 data() const { return start + BARRIER_BYTES + slot * T::STAGE_BYTES; }
    __device__ u32 filled() const { return start + 16 * slot; }
    __device__ u32 emptied() const { return filled() + 8; }
    __device__ void await_filled() const { await_lap(filled(), lap); }
    __device__ void await_emptied() const { await_lap(emptied(), lap ^ 1); }
    __device__ void expect(int bytes) const { expect_bytes(filled(), bytes); }
    __device__ void advance() {
        if (++slot == count) slot = 0, lap ^= 1;
    }
};

// Each of the `feeders` and `readers` arrives once for a stage. The caller synchronizes them.
template <class T>
__device__ Stages<T> open_stages(int count, int feeders, int readers = T::WARPS) {
    extern __shared__ __align__(1024) char shared[];
    const Stages<T> ring{u32(__cvta_generic_to_shared(shared)), count};
    if (threadIdx.x < count)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                     "mbarrier.init.shared::cta.b64 [%0 + 8], %2; fence.proxy.async.shared::cta;"
                     :: "r"(ring.start + 16 * threadIdx.x), "r"(feeders), "r"(readers) : "memory");
    return ring;
}

// An asm statement has a fixed list of operands. WGMMA does not name those past its own sums.
#define ONE(i) "+f"((i < SUMS ? sums + 0 : unused + 0)[i])
#define FOUR(i) ONE(i), ONE(i + 1), ONE(i + 2), ONE(i + 3)
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)

// The instructions of Triton's `tl.sigmoid`.
__device__ float sigmoid(float value) {
    float power;
    asm("ex2.approx.f32 %0, %1;" : "=f"(power) : "f"(value * -1.4426950408889634f));
    return divide(1.0f, power + 1.0f);
}

// As `activated` in elementwise.py.
__device__ float silu(float x) { return x * sigmoid(x); }
__device__ float gelu_tanh(float x) {
    return x * sigmoid(1.5957691216057308f * x * (1.0f + 0.044715f * x * x));
}
