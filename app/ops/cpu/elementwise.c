// Norms, activations, and rotation with the cache write. A task is one token.

#include "kernels.h"

typedef enum { SILU, GELU, GELU_TANH, RELU } Activation;

// LayerNorm if there is a bias, else RMSNorm. `values` is padded with zeros.
static void normalize(float *values, long width, const void *weight, const void *bias, float eps,
                      Format format) {
    floats sums = {0}, squares = {0};
    if (bias) {
        for (long i = 0; i < width; i += LANES) sums += load(values + i);
        float mean = sum_of(sums) / width;
        for (long i = 0; i < width; i += LANES)
            store(values + i,
                  choose(counting_from(i) < (int)width, load(values + i) - mean, splat(0)));
    }
    for (long i = 0; i < width; i += LANES)
        squares = multiply_add(load(values + i), load(values + i), squares);
    float scale = 1 / sqrtf(sum_of(squares) / width + eps);
    ROW(terms, width);
    widen(terms, weight, format, 0, width);
    for (long i = 0; i < width; i += LANES)
        store(values + i, load(values + i) * scale * load(terms + i));
    if (!bias) return;
    widen(terms, bias, format, 0, width);
    for (long i = 0; i < width; i += LANES) store(values + i, load(values + i) + load(terms + i));
}

typedef struct {
    const void *x, *weight, *bias;
    void *residual, *y;
    long width;
    float eps;
    Format format;
} NormJob;

static void norm_row(const void *job, long row) {
    const NormJob *n = job;
    const long width = n->width, at = row * width;
    ROW(values, width);
    widen(values, n->x, n->format, at, width);
    if (n->residual) {
        ROW(earlier, width);
        widen(earlier, n->residual, n->format, at, width);
        for (long i = 0; i < width; i += LANES)
            store(values + i, load(values + i) + load(earlier + i));
        narrow(n->residual, n->format, at, values, width);
        if (n->format != FLOAT32) widen(values, n->residual, n->format, at, width);  // as rounded
    }
    normalize(values, width, n->weight, n->bias, n->eps, n->format);
    narrow(n->y, n->format, at, values, width);
}

// Adds x to the residual, if there is one, and writes the norm of that sum to y.
void norm(const void *x, void *residual, void *y, const void *weight, const void *bias, float eps,
          int rows, int width, Format format) {
    NormJob job = {x, weight, bias, residual, y, width, eps, format};
    run_tasks(norm_row, &job, rows, (long)rows * width);
}

// The share of a normal distribution below x, by Abramowitz and Stegun's formula 7.1.26.
INLINE floats normal_share(floats x) {
    static const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0};
    floats z = magnitude(x) * 0.70710678f, t = 1 / multiply_add(z, splat(0.3275911f), splat(1));
    floats series = splat(1.061405429f);
    UNROLLED
    for (int term = 0; term < 5; term++) series = multiply_add(series, t, splat(terms[term]));
    floats tail = 0.5f * series * exponential(-z * z);
    return choose(x < 0, tail, 1 - tail);
}

INLINE floats activated(floats x, Activation activation) {
    if (activation == RELU) return larger(x, splat(0));
    if (activation == GELU) return x * normal_share(x);
    // (1 + tanh(u)) / 2 is the logistic function of 2u.
    floats slope = activation == SILU ? x : 1.59576912f * x * (1 + 0.044715f * x * x);
    return x / (1 + exponential(-slope));
}

typedef struct {
    const void *x;
    void *y;
    long width;
    Activation activation;
    int gated;
    Format format;
} ActivationJob;

static void activate_row(const void *job, long row) {
    const ActivationJob *a = job;
    const long width = a->width, at = row * width * (1 + a->gated);
    ROW(values, width);
    ROW(ups, width);
    widen(values, a->x, a->format, at, width);
    if (a->gated) widen(ups, a->x, a->format, at + width, width);
    for (long i = 0; i < width; i += LANES) {
        floats result = activated(load(values + i), a->activation);
        store(values + i, a->gated ? result * load(ups + i) : result);
    }
    narrow(a->y, a->format, row * width, values, width);
}

// `width` is that of y.
void activate(const void *x, void *y, int rows, int width, Activation activation, int gated,
              Format format) {
    ActivationJob job = {x, y, width, activation, gated, format};
    run_tasks(activate_row, &job, rows, (long)rows * width);
}

typedef struct {
    const void *qkv;
    void *queries, *cache;
    const int32_t *positions, *slots;
    const float *rope;  // [position][cosines, then sines]
    const void *norm_weights[2];
    float eps;
    long query_heads, kv_heads, dim, pairs;
    Format format;
} RotationJob;

static void rotate(float *head, const float *cosines, long pairs) {
    const float *sines = cosines + pairs;
    long i = 0;
    for (; i + LANES <= pairs; i += LANES) {
        floats first = load(head + i), second = load(head + pairs + i);
        store(head + i, first * load(cosines + i) - second * load(sines + i));
        store(head + pairs + i, second * load(cosines + i) + first * load(sines + i));
    }
    for (; i < pairs; i++) {
        float first = head[i], second = head[pairs + i];
        head[i] = first * cosines[i] - second * sines[i];
        head[pairs + i] = second * cosines[i] + first * sines[i];
    }
}

// A page of values is [token][dim], but one of keys is [dim][token], so that scores need no sums
// across lanes. `entry` counts the key heads and then the value heads.
static void cache_head(const RotationJob *r, float *head, long slot, long entry) {
    const long dim = r->dim, page = (slot / PAGE * 2 * r->kv_heads + entry) * PAGE * dim;
    const float overflow = r->format == FLOAT16    ? 65520
                           : r->format == BFLOAT16 ? 0x1.ffp127f
                                                   : INFINITY;
    for (long i = 0; i < dim; i += LANES)
        store(head + i, choose(magnitude(load(head + i)) < overflow, load(head + i), splat(0)));
    if (entry >= r->kv_heads) {
        narrow(r->cache, r->format, page + slot % PAGE * dim, head, dim);
    } else if (r->format == FLOAT32) {
        for (long i = 0; i < dim; i++) ((float *)r->cache)[page + i * PAGE + slot % PAGE] = head[i];
    } else {
        uint16_t bits[dim];
        narrow(bits, r->format, 0, head, dim);
        for (long i = 0; i < dim; i++)
            ((uint16_t *)r->cache)[page + i * PAGE + slot % PAGE] = bits[i];
    }
}

static void rotate_row(const void *job, long row) {
    const RotationJob *r = job;
    const long dim = r->dim, queries = r->query_heads, heads = queries + 2 * r->kv_heads;
    ROW(head, dim);
    for (long index = 0; index < (r->slots[row] < 0 ? queries : heads); index++) {
        widen(head, r->qkv, r->format, (row * heads + index) * dim, dim);
        if (index < queries + r->kv_heads) {
            const void *weight = r->norm_weights[index >= queries];
            if (weight) normalize(head, dim, weight, NULL, r->eps, r->format);
            if (r->rope) rotate(head, r->rope + r->positions[row] * 2 * r->pairs, r->pairs);
        }
        if (index < queries)
            narrow(r->queries, r->format, (row * queries + index) * dim, head, dim);
        else cache_head(r, head, r->slots[row], index - queries);
    }
}

void rotate_and_cache(const void *qkv, void *queries, void *cache, const int32_t *positions,
                      const int32_t *slots, const float *rope, const void *query_norm,
                      const void *key_norm, float eps, int rows, int query_heads, int kv_heads,
                      int dim, int pairs, Format format) {
    RotationJob job = {qkv, queries,     cache,    positions, slots, rope,  {query_norm, key_norm},
                       eps, query_heads, kv_heads, dim,       pairs, format};
    // Keys are written a cache line apart, so each counts for a line.
    run_tasks(rotate_row, &job, rows, (long)rows * (query_heads + PAGE * kv_heads) * dim);
}
