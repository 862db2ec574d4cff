// Gated DeltaNet, with one recurrence for prefill and decode.
//
// A layer's state has a line for each key dim of each head's matrix, and then a ring with the last
// few tokens' whole inputs. A row is a token that is new, or is replayed from the ring.

#include "kernels.h"

enum { SLAB = 4 };  // vectors of value dims that go through a sequence together
static const float L2_EPS = 1e-6f;

typedef struct {
    const int32_t *cu_seqlens, *starts, *bases, *commits, *blocks;
    long sequences, state_blocks, ring_size;
    long key_heads, heads, key_dim, dim, taps;
    long line, part_lines, parts, part_bytes;
} Plan;

typedef struct {
    Plan p;
    const void *x;
    void *out;
    char *memory;
    const float *convolution, *decay_rates, *decay_biases, *norm;
    float eps;
    long pool_size, first_line;
    Format format;
    long convolved, width;  // of x
    // A row of `mixed` is [queries | keys | values | betas | decays]. Outputs replace the values.
    float *mixed;
    long mixed_width;
    const long *first_rows;  // of each sequence
} Job;

static float *state_line(const Job *j, long seq, long line) {
    const Plan *p = &j->p;
    const long at = j->first_line + line, part = at / p->part_lines;
    const long block = p->blocks[seq * p->state_blocks + part / p->parts];
    char *page = j->memory + (part % p->parts * j->pool_size + block) * p->part_bytes;
    return (float *)page + at % p->part_lines * p->line;
}

static void exchange_with_ring(const Job *j, long seq, long position, float *inputs, int write) {
    const Plan *p = &j->p;
    long line = p->heads * p->key_dim + position % p->ring_size * divide_up(j->width, p->line);
    for (long i = 0; i < j->width; i += p->line) {
        float *kept = state_line(j, seq, line++);
        const long size = least(p->line, j->width - i) * sizeof(float);
        memcpy(write ? kept : inputs + i, write ? inputs + i : kept, size);
    }
}

static long token_at(const Job *j, long seq, long position) {
    return j->p.cu_seqlens[seq] + position - j->p.starts[seq];
}

static long owner_of(const Job *j, long row) {
    long low = 0, high = j->p.sequences;
    while (high - low > 1) *(j->first_rows[(low + high) / 2] <= row ? &low : &high) = (low + high) / 2;
    return low;
}

INLINE floats silu(floats x) { return x / (1 + exponential(-x)); }

static float sum_of_squares(const float *values, long count) {
    floats sums = {0};
    long i = 0;
    for (; i + LANES <= count; i += LANES)
        sums = multiply_add(load(values + i), load(values + i), sums);
    float total = sum_of(sums);
    for (; i < count; i++) total += values[i] * values[i];
    return total;
}

static void convolve_row(const void *job, long row) {
    const Job *j = job;
    const Plan *p = &j->p;
    const long seq = owner_of(j, row), position = p->bases[seq] + row - j->first_rows[seq];
    const long count = j->convolved, whole = count / LANES * LANES;
    float *inputs = scratch(FOR_TASK, round_up(j->width, LANES));
    float *mixed = j->mixed + row * j->mixed_width;
    memset(mixed, 0, j->mixed_width * sizeof(float));
    for (long tap = most(p->taps - 1 - position, 0); tap < p->taps; tap++) {
        const long at = position - (p->taps - 1 - tap);
        if (at < p->starts[seq]) exchange_with_ring(j, seq, at, inputs, 0);
        else widen(inputs, j->x, j->format, token_at(j, seq, at) * j->width, j->width);
        const float *weights = j->convolution + tap * count;
        for (long i = 0; i < whole; i += LANES)
            store(mixed + i, multiply_add(load(inputs + i), load(weights + i), load(mixed + i)));
        for (long i = whole; i < count; i++) mixed[i] += inputs[i] * weights[i];
    }
    for (long i = 0; i < count; i += LANES) store(mixed + i, silu(load(mixed + i)));
    for (long head = 0; head < 2 * p->key_heads; head++) {
        float *values = mixed + head * p->key_dim;
        float scale = 1 / sqrtf(sum_of_squares(values, p->key_dim) + L2_EPS);
        if (head < p->key_heads) scale /= sqrtf(p->key_dim);
        for (long i = 0; i < p->key_dim; i++) values[i] *= scale;
    }
    const float *betas = inputs + j->width - 2 * p->heads, *decays = betas + p->heads;
    for (long head = 0; head < p->heads; head++) {
        const float biased = decays[head] + j->decay_biases[head];
        const float softplus = biased > 20 ? biased : log1pf(expf(biased));
        mixed[count + head] = 1 / (1 + expf(-betas[head]));
        mixed[count + p->heads + head] = expf(-j->decay_rates[head] * softplus);
    }
}

// The constant size makes the common case a few moves.
INLINE void copy_slab(void *to, const void *from, long count) {
    if (count == SLAB * LANES) memcpy(to, from, SLAB * LANES * sizeof(float));
    else memcpy(to, from, count * sizeof(float));
}

// `values` go in, and the token's outputs come back in their place.
INLINE void advance(floats (*matrix)[SLAB], long key_dim, const float *query, const float *key,
                    floats *values, float beta, float decay) {
    floats recalled[SLAB] = {0}, change[SLAB], read[SLAB] = {0};
    for (long i = 0; i < key_dim; i++) {
        UNROLLED
        for (int v = 0; v < SLAB; v++)
            recalled[v] = multiply_add(matrix[i][v], splat(key[i]), recalled[v]);
    }
    UNROLLED
    for (int v = 0; v < SLAB; v++) change[v] = (values[v] - recalled[v] * decay) * beta;
    for (long i = 0; i < key_dim; i++) {
        const floats k = splat(key[i]), q = splat(query[i]);
        UNROLLED
        for (int v = 0; v < SLAB; v++) {
            const floats updated = multiply_add(change[v], k, matrix[i][v] * decay);
            matrix[i][v] = updated;
            read[v] = multiply_add(updated, q, read[v]);
        }
    }
    UNROLLED
    for (int v = 0; v < SLAB; v++) values[v] = read[v];
}

static void scan_head(const void *job, long index) {
    const Job *j = job;
    const Plan *p = &j->p;
    const long seq = index / p->heads, head = index % p->heads, key_dim = p->key_dim;
    const long query_at = head / (p->heads / p->key_heads) * key_dim, keys = p->key_heads * key_dim;
    const long first = j->first_rows[seq], last_kept = first + p->commits[seq] - p->bases[seq] - 1;
    floats matrix[key_dim][SLAB];
    float *lines[key_dim];
    for (long i = 0; i < key_dim; i++)
        lines[i] = i && (j->first_line + head * key_dim + i) % p->part_lines
                       ? lines[i - 1] + p->line
                       : state_line(j, seq, head * key_dim + i);
    for (long column = 0; column < p->dim; column += SLAB * LANES) {
        const long count = least(SLAB * LANES, p->dim - column);
        if (!p->bases[seq] || count < SLAB * LANES) memset(matrix, 0, sizeof matrix);
        for (long i = 0; p->bases[seq] && i < key_dim; i++)
            copy_slab(matrix[i], lines[i] + column, count);
        for (long row = first; row < j->first_rows[seq + 1]; row++) {
            float *mixed = j->mixed + row * j->mixed_width;
            float *own = mixed + 2 * keys + head * p->dim + column;
            const float *gates = mixed + j->convolved + head;
            floats values[SLAB] = {0};
            copy_slab(values, own, count);
            advance(matrix, key_dim, mixed + query_at, mixed + keys + query_at, values, gates[0],
                    gates[p->heads]);
            copy_slab(own, values, count);
            for (long i = 0; row == last_kept && i < key_dim; i++)
                copy_slab(lines[i] + column, matrix[i], count);
        }
    }
}

static void finish_row(const void *job, long row) {
    const Job *j = job;
    const Plan *p = &j->p;
    const long seq = owner_of(j, row), position = p->bases[seq] + row - j->first_rows[seq];
    if (position < p->starts[seq]) return;
    const long token = token_at(j, seq, position), count = p->heads * p->dim;
    float *inputs = scratch(FOR_TASK, round_up(j->width, LANES) + LANES);
    widen(inputs, j->x, j->format, token * j->width, j->width);
    if (j->first_rows[seq + 1] - row <= p->ring_size) exchange_with_ring(j, seq, position, inputs, 1);
    float *outputs = j->mixed + row * j->mixed_width + j->convolved - count;
    for (float *head = outputs; head < outputs + count; head += p->dim) {
        const float scale = 1 / sqrtf(sum_of_squares(head, p->dim) / p->dim + j->eps);
        for (long i = 0; i < p->dim; i++) head[i] *= scale * j->norm[i];
    }
    for (long i = 0; i < count; i += LANES)
        store(inputs + i, load(outputs + i) * silu(load(inputs + j->convolved + i)));
    narrow(j->out, j->format, token * count, inputs, count);
}

void gated_delta(const Plan *p, const void *x, void *out, char *memory, const float *convolution,
                 const float *decay_rates, const float *decay_biases, const float *norm, float eps,
                 long pool_size, long first_line, Format format) {
    long first_rows[p->sequences + 1];
    first_rows[0] = 0;
    for (long seq = 0; seq < p->sequences; seq++) {
        const long count = p->cu_seqlens[seq + 1] - p->cu_seqlens[seq];
        first_rows[seq + 1] = first_rows[seq] + p->starts[seq] - p->bases[seq] + count;
    }
    const long rows = first_rows[p->sequences], values = p->heads * p->dim;
    const long convolved = 2 * p->key_heads * p->key_dim + values;
    const long width = convolved + values + 2 * p->heads;
    const long mixed_width = round_up(convolved + 2 * p->heads, LANES) + LANES;
    const Job job = {*p, x, out, memory, convolution, decay_rates, decay_biases, norm, eps,
                     pool_size, first_line, format, convolved, width,
                     scratch(FOR_JOB, rows * mixed_width), mixed_width, first_rows};
    run_tasks(convolve_row, &job, rows, rows * p->taps * width);
    run_tasks(scan_head, &job, p->sequences * p->heads, rows * values * p->key_dim);
    run_tasks(finish_row, &job, rows, rows * width);
}
