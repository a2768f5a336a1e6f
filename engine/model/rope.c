#include "model/rope.h"

#include "base/util.h"

#include <math.h>

static void read_kind(const lt_config *parameters, lt_rope *rope) {
    static const char *const kinds[] = {"default", "linear", "llama3", "yarn", "proportional"};
    const char *key = lt_config_has(parameters, "rope_type") ? "rope_type" : "type";
    if (!lt_config_has(parameters, key) && lt_config_has(parameters, "factor"))
        lt_config_fail(parameters, "rope_type", "is missing, and must say how the factor applies");
    static const char *const of_phi3[] = {"default", "longrope", "su", "yarn"};
    if (rope->takes_longrope) {
        rope->kind = lt_config_choice(parameters, key, of_phi3, LT_COUNT(of_phi3), 0) > 0
                         ? LT_ROPE_LONG
                         : LT_ROPE_DEFAULT;
        return;
    }
    rope->kind =
        (lt_rope_kind)lt_config_choice(parameters, key, kinds, LT_COUNT(kinds), (int)rope->kind);
}

static void read_required(const lt_config *parameters, const char *key, double *value) {
    if (!lt_config_has(parameters, key))
        lt_config_fail(parameters, key, "is missing, and this kind of rotary needs it");
    lt_config_number(parameters, key, value);
}

double lt_yarn_scale(double factor, double slope) {
    return factor <= 1 ? 1 : 0.1 * slope * log(factor) + 1;
}

static void read_yarn(const lt_config *parameters, int max_tokens, lt_rope *rope) {
    rope->factor = max_tokens / rope->original_tokens;
    lt_config_number(parameters, "factor", &rope->factor);
    rope->beta_fast = 32;
    rope->beta_slow = 1;
    lt_config_number(parameters, "beta_fast", &rope->beta_fast);
    lt_config_number(parameters, "beta_slow", &rope->beta_slow);
    bool truncate = true;
    lt_config_flag(parameters, "truncate", &truncate);
    rope->fractional_ramp = !truncate;

    double slope = 0, divisor_slope = 0;
    lt_config_optional_number(parameters, "mscale", &slope);
    lt_config_optional_number(parameters, "mscale_all_dim", &divisor_slope);
    rope->scale = slope != 0 && divisor_slope != 0 ? lt_yarn_scale(rope->factor, slope) /
                                                         lt_yarn_scale(rope->factor, divisor_slope)
                                                   : lt_yarn_scale(rope->factor, 1);
    lt_config_number(parameters, "attention_factor", &rope->scale);
}

static void read_proportional(const lt_config *parameters, lt_rope *rope) {
    if (rope->fraction != 0) // Such a family would cut its heads as well.
        lt_config_refuse(parameters, "rope_type");
    rope->factor = rope->proportion = 1;
    lt_config_number(parameters, "factor", &rope->factor);
    lt_config_number(parameters, "partial_rotary_factor", &rope->proportion);
    if (rope->proportion > 1)
        lt_config_fail(parameters, "partial_rotary_factor", "must be at most 1");
}

// A run that passed the original context would turn all its keys anew, by long_factor.
static void read_longrope(const lt_config *parameters, int max_tokens, lt_rope *rope) {
    const json_t *divisors = lt_config_get(parameters, "short_factor");
    rope->divisor_count = (int)lt_min((int64_t)json_array_size(divisors), LT_MOST_ROPE_DIVISORS);
    bool sound = rope->divisor_count > 0 && json_array_size(divisors) <= LT_MOST_ROPE_DIVISORS;
    for (int i = 0; i < rope->divisor_count; i++) {
        rope->divisors[i] = (float)json_number_value(json_array_get(divisors, (size_t)i));
        sound &= rope->divisors[i] > 0;
    }
    if (!sound)
        lt_config_fail(parameters, "short_factor", "must be a list of positive numbers");
    rope->factor = max_tokens / rope->original_tokens;
    lt_config_number(parameters, "factor", &rope->factor);
    rope->scale = rope->factor <= 1 ? 1 : sqrt(1 + log(rope->factor) / log(rope->original_tokens));
    lt_config_number(parameters, "attention_factor", &rope->scale);
}

void lt_rope_read(const lt_config *parameters, int max_tokens, lt_rope *rope) {
    read_kind(parameters, rope);
    lt_config_number(parameters, "rope_theta", &rope->theta);

    if (rope->kind == LT_ROPE_PROPORTIONAL) {
        read_proportional(parameters, rope);
        return;
    }
    double fraction = rope->fraction != 0 ? rope->fraction : 1;
    lt_config_number(parameters, "partial_rotary_factor", &fraction);
    if (rope->fraction != 0)
        rope->fraction = fraction;
    else if (fraction != 1)
        lt_config_refuse(parameters, "partial_rotary_factor");

    if (rope->original_tokens == 0) {
        rope->original_tokens = max_tokens;
        lt_config_number(parameters, "original_max_position_embeddings", &rope->original_tokens);
    }
    if (rope->kind == LT_ROPE_LINEAR || rope->kind == LT_ROPE_LLAMA3)
        read_required(parameters, "factor", &rope->factor);
    if (rope->kind == LT_ROPE_LLAMA3) {
        read_required(parameters, "low_freq_factor", &rope->low_factor);
        read_required(parameters, "high_freq_factor", &rope->high_factor);
    }
    if (rope->kind == LT_ROPE_YARN)
        read_yarn(parameters, max_tokens, rope);
    if (rope->kind == LT_ROPE_LONG)
        read_longrope(parameters, max_tokens, rope);
}

static int rotary_width(const lt_rope *rope, int head_dim) {
    return rope->fraction != 0 ? (int)(head_dim * rope->fraction) : head_dim;
}

// An odd width turns one element more, as in transformers.
int lt_rope_pairs(const lt_rope *rope, int head_dim) {
    return (int)lt_div_up(rotary_width(rope, head_dim), 2);
}

// Slows the long waves by `factor`, keeps the short ones, and blends those between.
static float llama3_frequency(const lt_rope *rope, float frequency) {
    const float wavelength = 1 / frequency * (float)(2 * M_PI), factor = (float)rope->factor;
    if (wavelength > (float)(rope->original_tokens / rope->low_factor))
        return frequency / factor;
    if (wavelength < (float)(rope->original_tokens / rope->high_factor))
        return frequency;
    const float turns = 1 / wavelength * (float)rope->original_tokens;
    const float kept =
        (turns - (float)rope->low_factor) / (float)(rope->high_factor - rope->low_factor);
    return (1 - kept) * frequency / factor + kept * frequency;
}

// Which frequency turns so many times over the original context.
static double yarn_index(const lt_rope *rope, int width, double turns) {
    return width * log(rope->original_tokens / (turns * 2 * M_PI)) / (2 * log(rope->theta));
}

static float yarn_frequency(const lt_rope *rope, int width, int index, float period) {
    double low = yarn_index(rope, width, rope->beta_fast);
    double high = yarn_index(rope, width, rope->beta_slow);
    low = fmax(rope->fractional_ramp ? low : floor(low), 0);
    high = fmin(rope->fractional_ramp ? high : ceil(high), width - 1);
    const float span = low == high ? 0.001F : (float)(high - low);
    const float kept = 1 - fminf(fmaxf(((float)index - (float)low) / span, 0), 1);
    return 1 / ((float)rope->factor * period) * (1 - kept) + 1 / period * kept;
}

void lt_rope_frequencies(const lt_rope *rope, int head_dim, float *frequencies) {
    const int width = rotary_width(rope, head_dim);
    for (int i = 0; i < lt_rope_pairs(rope, head_dim); i++) {
        const double theta = (float)rope->theta, exponent = (float)(2 * i) / (float)width;
        const float period = (float)pow(theta, exponent);
        switch (rope->kind) {
        case LT_ROPE_DEFAULT:
            frequencies[i] = 1 / period;
            break;
        case LT_ROPE_LINEAR:
            frequencies[i] = 1 / period / (float)rope->factor;
            break;
        case LT_ROPE_LLAMA3:
            frequencies[i] = llama3_frequency(rope, 1 / period);
            break;
        case LT_ROPE_PROPORTIONAL:
            frequencies[i] =
                i < (int)(rope->proportion * width / 2) ? 1 / period / (float)rope->factor : 0;
            break;
        case LT_ROPE_LONG:
            frequencies[i] = 1 / (rope->divisors[i] * period);
            break;
        case LT_ROPE_YARN:
            frequencies[i] = yarn_frequency(rope, width, i, period);
            break;
        }
    }
}
