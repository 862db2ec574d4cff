// What the kernels share: threads, scratch memory, and rows of activations in any float format.

#pragma once

#include "simd.h"

enum { PAGE = 16 };  // tokens in a block of the cache

typedef void Task(const void *job, long index);

// Runs task(job, 0) to task(job, count - 1), on any threads and in any order. `work` is roughly
// the number of values that they read in all; a little is not worth sharing.
void run_tasks(Task *task, const void *job, long count, long work);
int thread_count(void);
// A hint of what the next large job will read. The address need not stay valid.
void expect_to_read(const void *start, long bytes);

// Memory that is the calling thread's until it next asks for the same use.
typedef enum { FOR_JOB, FOR_TASK, FOR_EXPERTS, USES } Use;
float *scratch(Use use, long count);

// `at` and `count` are in values. `widen` adds zeros up to a whole number of vectors.
void widen(float *to, const void *from, Format format, long at, long count);
void narrow(void *to, Format format, long at, const float *from, long count);

typedef enum { SILU, GELU, GELU_TANH, RELU, CLAMPED_SWIGLU } Activation;
// If gated, a row of x is [gate | up]. `width` is that of y.
void activate(const void *x, void *y, int rows, int width, Activation activation, int gated,
              Format format);

INLINE long value_size(Format format) { return format == FLOAT32 ? 4 : 2; }

// Room for `count` floats on the stack, in whole vectors.
#define ROW(name, count) float name[round_up(most(count, 1), LANES)] ALIGNED
