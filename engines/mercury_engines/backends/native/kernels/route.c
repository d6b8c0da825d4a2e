// Chooses a row's experts from the router's logits, as `TorchOps.route` does.
#include <math.h>

#include "kernels.h"

// `ops.py` stores these fields of `MoeConfig` among the weights.
typedef struct { float top_k, num_groups, top_groups, sigmoid, normalise, scale, capacity; } Rule;

// Returns the index of the largest of `values`, and sets it to minus infinity. With NaNs it returns any index.
static int64_t take_largest(float *values, int64_t count, float *largest) {
    int64_t best = 0;
    for (int64_t i = 1; i < count; i++)
        if (values[i] > values[best]) best = i;
    *largest = values[best], values[best] = -INFINITY;
    return best;
}

// Leaves only the experts of the groups whose two best experts rank highest.
static void keep_best_groups(float *ranking, int64_t experts, const Rule *rule) {
    int64_t groups = rule->num_groups, size = experts / groups;
    float copy[experts], merits[groups], first, second;
    memcpy(copy, ranking, sizeof copy);
    for (int64_t group = 0; group < groups; group++) {
        take_largest(copy + group * size, size, &first), take_largest(copy + group * size, size, &second);
        merits[group] = first + second;
    }
    memcpy(copy, ranking, sizeof copy);
    for (int64_t i = 0; i < experts; i++) ranking[i] = -INFINITY;
    for (int kept = 0; kept < rule->top_groups; kept++) {
        int64_t start = take_largest(merits, groups, &first) * size;
        memcpy(ranking + start, copy + start, size * sizeof(float));
    }
}

static void score(float *scores, const float *logits, int64_t experts, const Rule *rule) {
    float peak = -INFINITY, sum = 0;
    for (int64_t i = 0; i < experts; i++) peak = MAX(peak, logits[i]);
    for (int64_t i = 0; i < experts; i++)
        sum += scores[i] = rule->sigmoid ? 1 / (1 + expf(-logits[i])) : expf(logits[i] - peak);
    for (int64_t i = 0; !rule->sigmoid && i < experts; i++) scores[i] /= sum;
}

// Writes a weight for every expert, which is 0 for those that are not chosen.
void route(const Pass *pass, const Instruction *op, int64_t row, const float *bias) {
    const int64_t experts = op->width;
    const Rule *rule = at(pass, op->c, row);
    float *weights = at(pass, op->out, row), scores[experts], ranking[experts], chosen_sum = 0, unused;
    score(scores, at(pass, op->a, row), experts, rule);
    for (int64_t i = 0; i < experts; i++) ranking[i] = scores[i] + bias[i], weights[i] = 0;
    if (rule->top_groups < rule->num_groups) keep_best_groups(ranking, experts, rule);
    for (int rank = 0; rank < rule->top_k; rank++) {
        int64_t expert = take_largest(ranking, experts, &unused);
        chosen_sum += weights[expert] = scores[expert];
    }
    float factor = rule->normalise ? rule->scale / chosen_sum : rule->scale;
    for (int64_t i = 0; i < experts; i++) weights[i] *= factor;
}

// Keeps the experts that rank highest for any row of the block, and routes each row among those.
static void route_block(const Pass *pass, int64_t block, int thread) {
    (void)thread;
    const Instruction *op = pass->now;
    const int64_t experts = op->width, first = block * op->size, end = MIN(first + op->size, pass->rows);
    const Rule *rule = at(pass, op->c, 0);
    const float *bias = at(pass, op->b, 0);
    float scores[experts], best[experts], kept_bias[experts], unused;
    for (int64_t i = 0; i < experts; i++) best[i] = kept_bias[i] = -INFINITY;
    for (int64_t row = first; row < end; row++) {
        score(scores, at(pass, op->a, row), experts, rule);
        for (int64_t i = 0; i < experts; i++) best[i] = MAX(best[i], scores[i] + bias[i]);
    }
    for (int kept = 0; kept < rule->capacity; kept++) {
        int64_t expert = take_largest(best, experts, &unused);
        kept_bias[expert] = bias[expert];
    }
    for (int64_t row = first; row < end; row++) route(pass, op, row, kept_bias);
}

void route_blocks(const Pass *pass) { parallel_for(pass, route_block, CEILING(pass->rows, pass->now->size)); }
