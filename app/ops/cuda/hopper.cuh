// The instructions of Hopper that several kernels need and C++ has no words for.
// TYPE is "bf16" or "f16".

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

struct __align__(64) TensorMap { u64 opaque[16]; };

// Shows the compiler that a warp's lanes agree, so that it can use uniform registers.
__device__ int uniform(int value) { return __shfl_sync(~0u, value, 0); }

template <int COUNT>
__device__ void lower_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT));
}

template <int COUNT>
__device__ void raise_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT));
}

// Barriers

__device__ void await_inputs() {
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

__device__ void await_phase(u32 barrier, int parity) {
    asm volatile("{ .reg .pred done; AGAIN:"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }"
                 :: "r"(barrier), "r"(parity) : "memory");
}

// Arrives, and has the phase wait for copies of this many bytes too.
__device__ void expect_bytes(u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(barrier), "r"(bytes) : "memory");
}

__device__ void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Matmuls

__device__ void begin_sums() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ void commit_sums() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// The compiler does not know when wgmma uses its registers. This keeps other uses on their side.
__device__ void pin(float& value) { asm volatile("" : "+f"(value) :: "memory"); }
__device__ void pin(u32& value) { asm volatile("" : "+r"(value) :: "memory"); }

template <class Value, int COUNT>
__device__ void pin(Value (&values)[COUNT]) {
#pragma unroll
    for (int at = 0; at < COUNT; ++at) pin(values[at]);
}

template <int PENDING>
__device__ void await_sums() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

template <int PENDING, int COUNT>
__device__ void await_sums(float (&sums)[COUNT]) {
    await_sums<PENDING>();
    pin(sums);
}

// Arithmetic

// Triton's division.
__device__ float divide(float x, float by) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(by));
    return x;
}

__device__ u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
