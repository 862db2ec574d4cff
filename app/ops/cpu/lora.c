// LoRA's terms. A task is one module for one tile of tokens, and sums each token by itself.
// The layouts are those of ops/lora.py.

#include "kernels.h"

enum { TILE = 16, ROW_UNIT = 64, CHAINS = 4 };  // CHAINS sums run side by side

typedef struct {
    int32_t adapter_index, tokens[TILE];
} Tile;

typedef struct {
    int32_t row, first, width;
} Module;

typedef struct {
    const void *x;
    void *y;
    const float *weights;
    const int64_t *index;
    const Tile *tiles;
    const Module *modules;
    long x_stride, input_step, y_stride, weights_stride, index_stride;
    int module_count, inputs, lookup;
    Format format;
} LoraJob;

// low = x @ a.T, with room for a whole number of CHAINS.
static void shrink(float *low, const float *x, const float *a, long rank, long inputs) {
    const long stride = round_up(inputs, ROW_UNIT);
    for (long r = 0; r < rank; r += CHAINS) {
        floats sums[CHAINS] = {0};
        for (long i = 0; i < inputs; i += LANES) {
            UNROLLED
            for (int n = 0; n < CHAINS; n++) {
                const float *row = a + least(r + n, rank - 1) * stride;
                sums[n] = multiply_add(load(x + i), load(row + i), sums[n]);
            }
        }
        for (int n = 0; n < CHAINS; n++) low[r + n] = sum_of(sums[n]);
    }
}

// y += low @ b, for `width` values from `at` on.
static void expand(void *y, Format format, long at, const float *low, const float *b, long rank,
                   long width) {
    const long stride = round_up(width, ROW_UNIT);
    for (long i = 0; i < width; i += CHAINS * LANES) {
        floats sums[CHAINS] = {0};
        for (long r = 0; r < rank; r++) {
            const float *row = b + r * stride + i;
            UNROLLED
            for (int n = 0; n < CHAINS; n++)
                sums[n] = multiply_add(splat(low[r]), load(row + n * LANES), sums[n]);
        }
        const long count = least(CHAINS * LANES, width - i);
        float values[CHAINS * LANES] ALIGNED;
        widen(values, y, format, at + i, count);
        for (int n = 0; n * LANES < count; n++)
            store(values + n * LANES, load(values + n * LANES) + sums[n]);
        narrow(y, format, at + i, values, count);
    }
}

static void add_to_tile(const void *job, long task) {
    const LoraJob *l = job;
    const Tile *tile = &l->tiles[task / l->module_count];
    const long place = task % l->module_count;
    const Module *module = &l->modules[place];
    const int64_t *entry = l->index + tile->adapter_index * l->index_stride + 2 * module->row;
    const long rank = entry[0], stride = round_up(l->inputs, ROW_UNIT);
    if (!rank) return;
    const float *a = l->weights + tile->adapter_index * l->weights_stride + entry[1];
    ROW(low, round_up(rank, CHAINS));
    ROW(x, l->lookup ? 0 : l->inputs);
    for (int n = 0; n < TILE && tile->tokens[n] >= 0; n++) {
        const long token = tile->tokens[n];
        if (l->lookup) {
            const int32_t id = ((const int32_t *)l->x)[token];
            for (long r = 0; r < rank; r++) low[r] = a[r * stride + id];
        } else {
            widen(x, l->x, l->format, token * l->x_stride + place * l->input_step, l->inputs);
            shrink(low, x, a, rank, l->inputs);
        }
        const long at = token * l->y_stride + module->first;
        expand(l->y, l->format, at, low, a + rank * stride, rank, module->width);
    }
}

void add_lora(const void *x, void *y, const float *weights, const int64_t *index, const Tile *tiles,
              const Module *modules, long x_stride, long input_step, long y_stride,
              long weights_stride, long index_stride, int tile_count, int module_count, int inputs,
              int lookup, Format format, long work) {
    LoraJob job = {x, y, weights, index, tiles, modules, x_stride, input_step, y_stride,
                   weights_stride, index_stride, module_count, inputs, lookup, format};
    run_tasks(add_to_tile, &job, (long)tile_count * module_count, work);
}
