// The instructions that only prefill.cu needs.

#include "hopper.cuh"

__device__ u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }

__device__ u32 read_lane() {
    u32 lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    __builtin_assume(lane < 32);
    return lane;
}

// Barriers

// The copy engine and the tensor cores see what this thread has written to shared memory.
__device__ void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ void open_barrier(u64* barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :: "r"(address(barrier)), "r"(arrivals) : "memory");
}

__device__ void await_phase(u64* barrier, int parity) { await_phase(address(barrier), parity); }

// Once for the whole warp.
__device__ void arrive(u64* barrier) {
    asm volatile("{ .reg .pred one; elect.sync _|one, ~0;"
                 "@one mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                 :: "r"(address(barrier)) : "memory");
}

template <int THREADS>
__device__ void sync_named(int barrier) {
    asm volatile("bar.sync %0, %1;" :: "r"(barrier), "n"(THREADS) : "memory");
}

template <int THREADS>
__device__ void arrive_named(int barrier) {
    asm volatile("bar.arrive %0, %1;" :: "r"(barrier), "n"(THREADS) : "memory");
}

// Copies

__device__ void prefetch(const void* line) {
    asm volatile("prefetch.global.L2 [%0];" :: "l"(line));
}

template <int BYTES>
__device__ void copy_box(char (&to)[BYTES], const TensorMap& from, int row, u64* barrier) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%2], [%3, {0, %4, 0}], [%0];"
                 :: "r"(address(barrier)), "n"(BYTES), "r"(address(to)), "l"(&from), "r"(row)
                 : "memory");
}

__device__ void start_copy(uint4& to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(address(&to)), "l"(from));
}

// Matmuls

// It waits for nothing new. The text differs so that the compiler cannot hoist a wait out of two
// branches, to before the work that should overlap it.
__device__ void await_sums_again() {
    asm volatile("wgmma.wait_group.sync.aligned 0; // again" ::: "memory");
}

#define WGMMA(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE
#define FIRST_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, " \
    "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NEXT_32 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, " \
    "%47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FOUR(KIND, x) KIND((x)[0]), KIND((x)[1]), KIND((x)[2]), KIND((x)[3])
#define SIXTEEN(KIND, x) FOUR(KIND, x), FOUR(KIND, x + 4), FOUR(KIND, x + 8), FOUR(KIND, x + 12)
#define SUMS(KIND, x) SIXTEEN(KIND, x), SIXTEEN(KIND, x + 16)

// Each of these takes 16 terms of a sum.
__device__ void add_scores(float* scores, const u32* queries, u64 keys, bool first) {
    if (first)
        asm volatile(WGMMA(64) "{" FIRST_32 "}, {%32, %33, %34, %35}, %36, 0, 1, 1, 0;"
                     : SUMS("=f", scores) : FOUR("r", queries), "l"(keys));
    else
        asm volatile(WGMMA(64) "{" FIRST_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
                     : SUMS("+f", scores) : FOUR("r", queries), "l"(keys));
}

__device__ void add_scores(float* scores, u64 queries, u64 keys, bool first) {
    if (first)
        asm volatile(WGMMA(64) "{" FIRST_32 "}, %32, %33, 0, 1, 1, 0, 0;"
                     : SUMS("=f", scores) : "l"(queries), "l"(keys));
    else
        asm volatile(WGMMA(64) "{" FIRST_32 "}, %32, %33, 1, 1, 1, 0, 0;"
                     : SUMS("+f", scores) : "l"(queries), "l"(keys));
}

template <int DIMS>
__device__ void add_values(float* total, const u32* weights, u64 values, int keep) {
    if constexpr (DIMS == 64)
        asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %37, 0;"
                     WGMMA(64) "{" FIRST_32 "}, {%32, %33, %34, %35}, %36, keep, 1, 1, 1; }"
                     : SUMS("+f", total) : FOUR("r", weights), "l"(values), "r"(keep));
    else
        asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %69, 0;"
                     WGMMA(128) "{" FIRST_32 "," NEXT_32 "},"
                     "{%64, %65, %66, %67}, %68, keep, 1, 1, 1; }"
                     : SUMS("+f", total), SUMS("+f", total + 32)
                     : FOUR("r", weights), "l"(values), "r"(keep));
}

// Arithmetic

// Triton's exp2.
__device__ float power_of_2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
