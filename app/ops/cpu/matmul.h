// Packed matrices, and matmuls with several of them at once.

#pragma once

#include "kernels.h"

typedef struct {
    const uint8_t *codes;      // [panel][input][output]
    const float *scales;       // [panel][run][output]
    const uint8_t *exponents;  // MXFP4's scales, which are powers of two
    const uint8_t *zeros;      // of integer codes
    const float *table;
    const float *bias;       // padded to whole panels
    const int32_t *order;    // each column's input, or -1
    const void *next_codes;  // of the matrix that was built next, and so is probably used next
    int64_t next_bytes;
    int32_t format, outputs, inputs;
    int32_t width;  // columns, with their padding
    int32_t run;    // columns that share a scale: a power of two
    int32_t rounds_inputs;
} Matrix;

enum { GROUP_ROWS = 96 };  // about as many as stay in the cache while a matrix passes by

// One matrix and some rows.
typedef struct {
    const Matrix *matrix;
    const void *x;
    void *y;
    long rows, x_stride, y_stride;
    Format format;          // of x and y
    const int32_t *gather;  // which rows of x, if not the first
    float *staged;          // this and the rest are matmul.c's to fill in
    long tile_rows;
} Matmul;

void multiply(const Matrix *matrix, const char *x, char *y, int rows, Format format);
// The matrices have one shape, and each has at least one row.
void multiply_grouped(Matmul *group, long count);
