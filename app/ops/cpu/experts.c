// A mixture of experts: route the tokens, sort them by expert, run each expert once, and sum.
//
// A row of a matmul has the same bits whatever rows are beside it, and a token sums its experts in
// the order in which it chose them. So no token's result depends on another token.

#include "matmul.h"

// A long step goes in blocks that give each expert about this many rows: enough to hide the
// reading of its weights, while the activations stay small.
enum { ROWS_PER_EXPERT = 64 };

typedef struct {
    const Matrix *router, *const *gate_up, *const *down;
    const float *choice_bias, *gains;
    int32_t top_k, sigmoid, normalize, groups, top_groups, activation;
    float scale;
} Mixture;

typedef struct {
    int32_t expert, row;  // its row among all choices, once they are sorted by expert
    float weight;
} Choice;

typedef struct {
    const Mixture *mixture;
    const float *x;
    const int32_t *slots;
    float *y, *logits, *outputs;
    Choice *choices;  // [token][top_k]
} Block;

static int is_padding(const Block *block, long token) {
    return block->slots && block->slots[token] < 0;
}

// Closes the best of the open entries and returns it: the first of equals, and an open one even
// among NaNs.
static int take_best(const float *scores, char *open, int count) {
    int best = (char *)memchr(open, 1, count) - open;
    for (int i = best + 1; i < count; i++)
        if (open[i] && scores[i] > scores[best]) best = i;
    open[best] = 0;
    return best;
}

static void close_worst_groups(const Mixture *mixture, const float *scores, char *open) {
    const int groups = mixture->groups, size = mixture->router->outputs / groups;
    float totals[groups];
    char rejected[groups];
    for (int group = 0, at = 0; group < groups; group++, at += size) {
        totals[group] = 0, rejected[group] = 1;
        for (int i = 0; i < least(2, size); i++)
            totals[group] += scores[at + take_best(scores + at, open + at, size)];
    }
    for (int i = 0; i < mixture->top_groups; i++) take_best(totals, rejected, groups);
    for (int group = 0; group < groups; group++)
        memset(open + group * size, !rejected[group], size);
}

static void softmax(const float *logits, float *weights, int count) {
    float peak = logits[0], mass = 0;
    for (int i = 1; i < count; i++) peak = logits[i] > peak ? logits[i] : peak;
    for (int i = 0; i < count; i++) mass += weights[i] = expf(logits[i] - peak);
    for (int i = 0; i < count; i++) weights[i] /= mass;
}

static void route(const void *job, long token) {
    const Block *block = job;
    const Mixture *mixture = block->mixture;
    const int experts = mixture->router->outputs, top_k = mixture->top_k;
    float *scores = block->logits + token * experts, weights[experts], total = 1e-20f;
    char open[experts];
    memset(open, 1, experts);
    if (mixture->sigmoid) {
        for (int i = 0; i < experts; i++) {
            weights[i] = 1 / (1 + expf(-scores[i]));
            scores[i] = weights[i] + (mixture->choice_bias ? mixture->choice_bias[i] : 0);
        }
        if (mixture->groups > 1) close_worst_groups(mixture, scores, open);
    } else {
        softmax(scores, weights, experts);
    }
    Choice *choices = block->choices + token * top_k;
    for (int i = 0; i < top_k; i++) {
        choices[i].expert = take_best(scores, open, experts);
        total += choices[i].weight = weights[choices[i].expert];
    }
    for (int i = 0; i < top_k; i++) {
        choices[i].weight = choices[i].weight / (mixture->normalize ? total : 1) * mixture->scale;
        if (mixture->gains) choices[i].weight *= mixture->gains[choices[i].expert];
    }
}

// Afterwards, expert e has the rows from starts[e] to starts[e + 1].
static void sort_by_expert(const Block *block, long tokens, int32_t *starts, int32_t *row_tokens) {
    const long experts = block->mixture->router->outputs, top_k = block->mixture->top_k;
    memset(starts, 0, (experts + 1) * sizeof *starts);
    for (long at = 0; at < tokens * top_k; at++)
        if (!is_padding(block, at / top_k)) starts[block->choices[at].expert]++;
    for (long expert = 1; expert <= experts; expert++) starts[expert] += starts[expert - 1];
    for (long at = tokens * top_k; at--;) {
        Choice *choice = block->choices + at;
        if (!is_padding(block, at / top_k))
            row_tokens[choice->row = --starts[choice->expert]] = at / top_k;
    }
}

static void multiply_experts(const Matrix *const *matrices, long experts, const int32_t *starts,
                             const float *x, const int32_t *gather, float *y) {
    const long inputs = matrices[0]->inputs, outputs = matrices[0]->outputs;
    Matmul group[experts + starts[experts] / GROUP_ROWS];
    long count = 0;
    for (long expert = 0; expert < experts; expert++) {
        long first = starts[expert], end = starts[expert + 1];
        for (long parts = divide_up(end - first, GROUP_ROWS); parts; parts--) {
            long rows = divide_up(end - first, parts);
            group[count++] = (Matmul){matrices[expert], gather ? x : x + first * inputs,
                                      y + first * outputs, rows, inputs, outputs, FLOAT32,
                                      gather ? gather + first : NULL};
            first += rows;
        }
    }
    multiply_grouped(group, count);
}

static void sum_choices(const void *job, long token) {
    const Block *block = job;
    const long width = block->mixture->router->inputs, top_k = block->mixture->top_k;
    ROW(total, width);
    memset(total, 0, sizeof total);
    for (long i = 0; i < top_k && !is_padding(block, token); i++) {
        const Choice *choice = block->choices + token * top_k + i;
        const float *output = block->outputs + choice->row * width;
        const floats weight = splat(choice->weight);
        for (long at = 0; at < width; at += LANES)
            store(total + at, multiply_add(load(output + at), weight, load(total + at)));
    }
    memcpy(block->y + token * width, total, width * sizeof(float));
}

static void mix_block(Block *block, long tokens) {
    const Mixture *mixture = block->mixture;
    const Matrix *router = mixture->router;
    const long experts = router->outputs, width = router->inputs, inner = mixture->down[0]->inputs;
    const long choices = tokens * mixture->top_k;
    // The second matmul's results replace the first's. `sum_choices` reads whole vectors.
    const long results = choices * most(2 * inner, width) + LANES;
    block->outputs = scratch(FOR_EXPERTS, results + choices * inner + tokens * experts);
    float *activated = block->outputs + results;
    block->logits = activated + choices * inner;
    Choice chosen[choices];
    block->choices = chosen;
    int32_t starts[experts + 1], row_tokens[choices];

    multiply(router, (const char *)block->x, (char *)block->logits, tokens, FLOAT32);
    expect_to_read(NULL, 0);
    run_tasks(route, block, tokens, choices * experts);
    sort_by_expert(block, tokens, starts, row_tokens);
    multiply_experts(mixture->gate_up, experts, starts, block->x, row_tokens, block->outputs);
    activate(block->outputs, activated, starts[experts], inner, mixture->activation, 1, FLOAT32);
    expect_to_read(router->next_codes, router->next_bytes);
    multiply_experts(mixture->down, experts, starts, activated, NULL, block->outputs);
    run_tasks(sum_choices, block, tokens, choices * width);
}

void mix_experts(const Mixture *mixture, const float *x, const int32_t *slots, float *y,
                 int tokens) {
    const long width = mixture->router->inputs;
    const long limit = ROWS_PER_EXPERT * mixture->router->outputs / mixture->top_k;
    for (long first = 0, blocks = divide_up(tokens, limit); blocks; blocks--) {
        Block block = {mixture, x + first * width, slots ? slots + first : NULL, y + first * width};
        long count = divide_up(tokens - first, blocks);
        mix_block(&block, count);
        first += count;
    }
}
