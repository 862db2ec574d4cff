// Norms, activations, and rotation with the cache write. A task is one token.

#include "kernels.h"

// LayerNorm if there is a bias, else RMSNorm. `values` is padded with zeros, and `format` is that
// of the weight, which may be absent.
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
    if (weight) widen(terms, weight, format, 0, width);
    for (long i = 0; i < width; i += LANES)
        store(values + i, load(values + i) * scale * (weight ? load(terms + i) : splat(1)));
    if (!bias) return;
    widen(terms, bias, format, 0, width);
    for (long i = 0; i < width; i += LANES) store(values + i, load(values + i) + load(terms + i));
}

typedef struct {
    const void *x, *weight, *bias, *inner;
    void *residual, *y;
    long width;
    float eps, scale;
    Format format, weight_format;
} NormJob;

static void norm_row(const void *job, long row) {
    const NormJob *n = job;
    const long width = n->width, at = row * width;
    ROW(values, width);
    widen(values, n->x, n->format, at, width);
    if (n->residual) {
        ROW(earlier, width);
        widen(earlier, n->residual, n->format, at, width);
        if (n->inner) normalize(values, width, n->inner, NULL, n->eps, n->weight_format);
        for (long i = 0; i < width; i += LANES)
            store(values + i, (load(values + i) + load(earlier + i)) * n->scale);
        narrow(n->residual, n->format, at, values, width);
        if (n->format != FLOAT32) widen(values, n->residual, n->format, at, width);  // as rounded
    }
    normalize(values, width, n->weight, n->bias, n->eps, n->weight_format);
    narrow(n->y, n->format, at, values, width);
}

// Adds x to the residual, if there is one, and writes the norm of that sum to y.
void norm(const void *x, void *residual, void *y, const void *weight, const void *bias,
          const void *inner, float eps, float scale, int rows, int width, Format format,
          Format weight_format) {
    NormJob job = {x, weight, bias, inner, residual, y, width, eps, scale, format, weight_format};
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

// gpt-oss's, with the constants of ops/experts.py.
INLINE floats clamped_swiglu(floats gate, floats up) {
    gate = smaller(gate, splat(7)), up = larger(smaller(up, splat(7)), splat(-7));
    return gate / (1 + exponential(-1.702f * gate)) * (up + 1);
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
        floats x = load(values + i);
        if (a->activation == CLAMPED_SWIGLU) x = clamped_swiglu(x, load(ups + i));
        else x = activated(x, a->activation) * (a->gated ? load(ups + i) : splat(1));
        store(values + i, x);
    }
    narrow(a->y, a->format, row * width, values, width);
}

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
    const float *query_gains;
    const float *cache_scales;  // [key or value][KV head], if the cache is FP8
    float eps;
    int value_norm;
    long query_heads, kv_heads, dim, pairs;
    Format format, weight_format;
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
// across lanes. `page` counts the pages of the whole cache.
static void cache_head(void *cache, Format format, long page, long slot, float *head, long dim,
                       int is_value) {
    const long start = page * PAGE * dim, place = slot % PAGE;
    const float overflow = format == FLOAT16 ? 65520 : format == BFLOAT16 ? 0x1.ffp127f : INFINITY;
    for (long i = 0; i < dim; i += LANES)
        store(head + i, choose(magnitude(load(head + i)) < overflow, load(head + i), splat(0)));
    if (is_value) {
        narrow(cache, format, start + place * dim, head, dim);
    } else if (format == FLOAT32) {
        for (long i = 0; i < dim; i++) ((float *)cache)[start + i * PAGE + place] = head[i];
    } else {
        uint16_t bits[dim];
        narrow(bits, format, 0, head, dim);
        for (long i = 0; i < dim; i++) ((uint16_t *)cache)[start + i * PAGE + place] = bits[i];
    }
}

static void cache_fp8_head(uint8_t *cache, float scale, long page, long slot, const float *head,
                           long dim, int is_value) {
    bytes codes[divide_up(dim, LANES)];
    for (long i = 0; i < dim; i += LANES) codes[i / LANES] = to_fp8(load(head + i) / scale);
    uint8_t *first = cache + page * PAGE * dim + slot % PAGE * (is_value ? dim : 1);
    for (long i = 0; i < dim; i++) first[is_value ? i : i * PAGE] = ((uint8_t *)codes)[i];
}

static void rotate_row(const void *job, long row) {
    const RotationJob *r = job;
    const long dim = r->dim, queries = r->query_heads, heads = queries + 2 * r->kv_heads;
    const long slot = r->slots[row], first_page = slot / PAGE * 2 * r->kv_heads;
    ROW(head, dim);
    for (long index = 0; index < (slot < 0 ? queries : heads); index++) {
        widen(head, r->qkv, r->format, (row * heads + index) * dim, dim);
        if (index < queries + r->kv_heads) {
            const void *weight = r->norm_weights[index >= queries];
            if (weight) normalize(head, dim, weight, NULL, r->eps, r->weight_format);
            if (r->rope) rotate(head, r->rope + r->positions[row] * 2 * r->pairs, r->pairs);
        } else if (r->value_norm) {
            normalize(head, dim, NULL, NULL, r->eps, r->weight_format);
        }
        if (index < queries && r->query_gains)
            for (long i = 0; i < dim; i += LANES)
                store(head + i, load(head + i) * r->query_gains[r->positions[row]]);
        if (index < queries)
            narrow(r->queries, r->format, (row * queries + index) * dim, head, dim);
        else if (r->cache_scales)
            cache_fp8_head(r->cache, r->cache_scales[index - queries], first_page + index - queries,
                           slot, head, dim, index >= queries + r->kv_heads);
        else
            cache_head(r->cache, r->format, first_page + index - queries, slot, head, dim,
                       index >= queries + r->kv_heads);
    }
}

void rotate_and_cache(const void *qkv, void *queries, void *cache, const int32_t *positions,
                      const int32_t *slots, const float *rope, const void *query_norm,
                      const void *key_norm, const float *query_gains, const float *cache_scales,
                      float eps, int value_norm, int rows, int query_heads, int kv_heads, int dim,
                      int pairs, Format format, Format weight_format) {
    RotationJob job = {qkv, queries, cache, positions, slots, rope, {query_norm, key_norm},
                       query_gains, cache_scales, eps, value_norm, query_heads, kv_heads, dim,
                       pairs, format, weight_format};
    // Keys are written a cache line apart, so each counts for a line.
    run_tasks(rotate_row, &job, rows, (long)rows * (query_heads + PAGE * kv_heads) * dim);
}

typedef struct {
    const char *absorbed;
    const void *queries, *kv;
    char *out;
    void *cache;
    const int32_t *positions, *slots;
    const float *rope;
    const void *norm_weight;
    float eps;
    long query_stride, head_stride, kv_stride, heads, latent, pairs;
    int interleaved;
    Format format;
} LatentJob;

// Reads one head's rotary dims, and turns them.
static void read_rotated(const LatentJob *l, long row, const void *from, long at, float *to) {
    const long pairs = l->pairs;
    const float *cosines = l->rope + l->positions[row] * 2 * pairs, *sines = cosines + pairs;
    widen(to, from, l->format, at, 2 * pairs);
    if (!l->interleaved) return rotate(to, cosines, pairs);
    for (long i = 0; i < pairs; i++) {
        float first = to[2 * i], second = to[2 * i + 1];
        to[2 * i] = first * cosines[i] - second * sines[i];
        to[2 * i + 1] = second * cosines[i] + first * sines[i];
    }
}

static void rotate_latent_row(const void *job, long row) {
    const LatentJob *l = job;
    const long latent = l->latent, dim = latent + 2 * l->pairs, size = value_size(l->format);
    ROW(values, dim + LANES);
    for (long head = 0, at = row * l->heads; head < l->heads; head++, at++) {
        memcpy(l->out + at * dim * size, l->absorbed + at * latent * size, latent * size);
        read_rotated(l, row, l->queries, row * l->query_stride + head * l->head_stride, values);
        narrow(l->out, l->format, at * dim + latent, values, 2 * l->pairs);
    }
    const long slot = l->slots[row];
    if (slot < 0) return;
    widen(values, l->kv, l->format, row * l->kv_stride, latent);
    normalize(values, latent, l->norm_weight, NULL, l->eps, l->format);
    read_rotated(l, row, l->kv, row * l->kv_stride + latent, values + latent);
    cache_head(l->cache, l->format, slot / PAGE, slot, values, dim, 0);
}

void rotate_and_cache_latent(const void *absorbed, const void *queries, const void *kv, void *out,
                             void *cache, const int32_t *positions, const int32_t *slots,
                             const float *rope, const void *norm_weight, float eps,
                             long query_stride, long head_stride, long kv_stride, int rows,
                             int heads, int latent, int pairs, int interleaved, Format format) {
    LatentJob job = {absorbed, queries, kv, out, cache, positions, slots, rope, norm_weight, eps,
                     query_stride, head_stride, kv_stride, heads, latent, pairs, interleaved,
                     format};
    run_tasks(rotate_latent_row, &job, rows, (long)rows * (heads + PAGE) * (latent + 2 * pairs));
}
