#include "cpu/kernels/program.h"

#include "cpu/kernels/elementary.h"
#include "cpu/kernels/rows.h"

// An instruction runs over this many elements at a time: enough to hide its dispatch, and few
// enough that a program's registers stay in the first-level cache.
enum { CHUNK = 256, REGISTERS = LT_PROGRAM_INPUTS + LT_PROGRAM_INSTRUCTIONS };

INLINE vec truth(ivec mask) {
    return (vec)(mask & (ivec)splat(1));
}

static vec vec_power(vec base, vec exponent) {
    vec result = base * base;
    if (any(exponent != 2.0F))
        for (int lane = 0; lane < LANES; lane++)
            if (exponent[lane] != 2)
                result[lane] = powf(base[lane], exponent[lane]);
    return result;
}

static vec vec_sin_or_cos(vec x, bool cosine) {
    ivec small = magnitude(x) < 0x1p20F;
    vec result = vec_sine((vec)((ivec)x & small), cosine);
    if (any(~small))
        for (int lane = 0; lane < LANES; lane++)
            if (!small[lane])
                result[lane] = cosine ? cosf(x[lane]) : sinf(x[lane]);
    return result;
}

// The remainder with the dividend's sign. Doubles hold it exactly while the quotient is small.
static vec vec_fmod(vec a, vec b) {
    ivec small = (magnitude(a / b) < 0x1p22F) & (magnitude(b) < INFINITY);
    dvec above = __builtin_convertvector(choose(small, magnitude(a), splat(0)), dvec);
    dvec below = __builtin_convertvector(choose(small, magnitude(b), splat(1)), dvec);
    dvec times = __builtin_convertvector(__builtin_convertvector(above / below, ivec), dvec);
    vec rest = __builtin_convertvector(above - times * below, vec);
    rest = (vec)((ivec)rest | ((ivec)a & INT32_MIN));
    if (any(~small))
        for (int lane = 0; lane < LANES; lane++)
            if (!small[lane])
                rest[lane] = fmodf(a[lane], b[lane]);
    return rest;
}

INLINE ivec has_other_sign(vec rest, vec divisor) {
    return (rest != 0.0F) & ((rest < 0.0F) ^ (divisor < 0.0F));
}

static vec vec_remainder(vec a, vec b) {
    vec rest = vec_fmod(a, b);
    return choose(has_other_sign(rest, b), rest + b, rest);
}

static vec vec_floor_divide(vec a, vec b) {
    vec rest = vec_fmod(a, b), plain = a / b;
    vec quotient = (a - rest) / b - truth(has_other_sign(rest, b)), whole = vec_floor(quotient);
    whole += truth(quotient - whole > 0.5F);
    whole = choose(quotient == 0.0F, (vec)((ivec)plain & INT32_MIN), whole);
    return choose(b == 0.0F, plain, whole);
}

INLINE ivec as_integers(vec x) {
    return __builtin_convertvector((vec)((ivec)x & (magnitude(x) < 0x1p31F)), ivec);
}

INLINE uvec stir(uvec state, vec argument) {
    state += (uvec)argument + LT_UNIFORM_STEP;
    state = (state ^ state >> 16) * LT_UNIFORM_FIRST_FACTOR;
    state = (state ^ state >> 13) * LT_UNIFORM_SECOND_FACTOR;
    return state ^ state >> 16;
}

INLINE vec vec_uniform(vec a, vec b, vec c) {
    ivec top = (ivec)(stir(stir(stir((uvec){0}, a), b), c) >> 9);
    return choose(is_nan(a) | is_nan(b) | is_nan(c), splat(NAN),
                  (__builtin_convertvector(top, vec) + 0.5F) * 0x1p-23F);
}

#define FORMULA_IDENTITY a
#define FORMULA_NEGATE (-a)
#define FORMULA_ABS magnitude(a)
#define FORMULA_SQRT square_root(a)
#define FORMULA_EXP vec_exp(a)
#define FORMULA_LOG vec_log(a)
#define FORMULA_LOG1P vec_log1p(a)
#define FORMULA_SIN vec_sin_or_cos(a, false)
#define FORMULA_COS vec_sin_or_cos(a, true)
#define FORMULA_FLOOR vec_floor(a)
#define FORMULA_ROUND vec_nearest(a)
#define FORMULA_TANH vec_tanh(a)
#define FORMULA_SIGMOID vec_gated(splat(1), a)
#define FORMULA_RELU larger(splat(0), a)
#define FORMULA_SILU vec_gated(a, a)
#define FORMULA_HARDSWISH (a * smaller(splat(6), larger(splat(0), a + 3.0F)) / 6.0F)
#define FORMULA_GELU vec_gelu(a)
#define FORMULA_GELU_TANH vec_gelu_tanh(a)
#define FORMULA_ADD (a + b)
#define FORMULA_SUBTRACT (a - b)
#define FORMULA_MULTIPLY (a * b)
#define FORMULA_DIVIDE (a / b)
#define FORMULA_FLOOR_DIVIDE vec_floor_divide(a, b)
#define FORMULA_REMAINDER vec_remainder(a, b)
#define FORMULA_POWER vec_power(a, b)
#define FORMULA_MAXIMUM vec_maximum(a, b)
#define FORMULA_MINIMUM vec_minimum(a, b)
#define FORMULA_LESS truth(a < b)
#define FORMULA_LESS_EQUAL truth(a <= b)
#define FORMULA_GREATER truth(a > b)
#define FORMULA_GREATER_EQUAL truth(a >= b)
#define FORMULA_EQUAL truth(a == b)
#define FORMULA_NOT_EQUAL truth(a != b)
#define FORMULA_BITWISE_AND __builtin_convertvector(as_integers(a) & as_integers(b), vec)
#define FORMULA_BITWISE_OR __builtin_convertvector(as_integers(a) | as_integers(b), vec)
#define FORMULA_UNIFORM vec_uniform(a, b, c)
#define FORMULA_MULTIPLY_ADD (a * b + c)
#define FORMULA_WHERE choose(a != 0.0F, b, c)

// Each applies one function to whole vectors. `to` may be an argument.
typedef void function_loop(float *to, const float *first, const float *second, const float *third,
                           int64_t count);

#define DEFINE_LOOP(constant, name, arguments)                                       \
    static void apply_##constant(float *to, const float *first, const float *second, \
                                 const float *third, int64_t count) {                \
        for (int64_t at = 0; at < count; at += LANES) {                              \
            vec a = load(first + at), b = (arguments) > 1 ? load(second + at) : a;   \
            vec c = (arguments) > 2 ? load(third + at) : b;                          \
            (void)c;                                                                 \
            store(to + at, FORMULA_##constant);                                      \
        }                                                                            \
    }
LT_FUNCTIONS(DEFINE_LOOP)

#define LIST_LOOP(constant, name, arguments) apply_##constant,
static function_loop *const LOOPS[] = {LT_FUNCTIONS(LIST_LOOP)};

void apply_in_place(lt_function function, float *values, int64_t count) {
    LOOPS[function](values, values, values, values, count);
}

typedef struct {
    const lt_program *program;
    const float *values[REGISTERS]; // each is in `own`, or is an input where it lies
    _Alignas(CACHE_LINE) float own[REGISTERS][CHUNK];
} machine;

static void stage_input(float *to, strided from, int64_t count) {
    if (from.stride == 0) {
        row_fill(to, lt_round_up(count, LANES), from.data[0]);
    } else if (from.stride == 1) {
        for (int64_t at = 0; at < count; at += LANES)
            store(to + at, load_padded(from.data + at, count - at, 1));
    } else {
        store(to + (count - 1) / LANES * LANES, splat(1));
        for (int64_t at = 0; at < count; at++)
            to[at] = from.data[at * from.stride];
    }
}

static void store_output(strided to, const float *from, int64_t count) {
    if (to.stride == 1)
        for (int64_t at = 0; at < count; at += LANES)
            store_part(to.data + at, load(from + at), count - at);
    else
        for (int64_t at = 0; at < count; at++)
            to.data[at * to.stride] = from[at];
}

static strided advanced(strided floats, int64_t distance) {
    return (strided){floats.data + distance * floats.stride, floats.stride};
}

// With several outputs, one may overwrite an input that is another's result.
static bool may_be_overwritten(const lt_program *program, int input) {
    for (int i = 1; i < program->outputs; i++)
        if (program->results[i] == input)
            return true;
    return false;
}

// No chunk is longer than the first, which fills in the constants.
static void run_chunk(machine *state, const strided *inputs, const strided *outputs, int64_t first,
                      int64_t count) {
    const lt_program *program = state->program;
    const float **values = state->values;
    bool whole = count % LANES == 0;
    for (int i = 0; i < program->inputs; i++) {
        bool lies = whole && inputs[i].stride == 1 && !may_be_overwritten(program, i);
        values[i] = lies ? inputs[i].data + first : state->own[i];
        if (!lies && (first == 0 || inputs[i].stride != 0))
            stage_input(state->own[i], advanced(inputs[i], first), count);
    }
    int last = LT_PROGRAM_INPUTS + program->length - 1;
    bool direct = whole && program->outputs == 1 && outputs[0].stride == 1;
    for (int at = LT_PROGRAM_INPUTS; at <= last; at++) {
        const lt_instruction *step = &program->code[at - LT_PROGRAM_INPUTS];
        float *to = state->own[at];
        if (step->function != LT_FN_CONSTANT) {
            if (direct && at == last && at == program->results[0])
                to = outputs[0].data + first;
            LOOPS[step->function](to, values[step->arguments[0]], values[step->arguments[1]],
                                  values[step->arguments[2]], count);
        } else if (first == 0) {
            row_fill(to, lt_round_up(count, LANES), step->constant);
        }
        values[at] = to;
    }
    for (int i = 0; i < program->outputs; i++)
        if (!direct || values[program->results[i]] != outputs[i].data + first)
            store_output(advanced(outputs[i], first), values[program->results[i]], count);
}

void run_program(const lt_program *program, const strided *inputs, const strided *outputs,
                 int64_t count) {
    machine state;
    state.program = program;
    memset(state.values, 0, sizeof state.values);
    for (int64_t first = 0; first < count; first += CHUNK)
        run_chunk(&state, inputs, outputs, first, lt_min(CHUNK, count - first));
}

double program_cycles(const lt_program *program) {
    return (2.0 * (program->inputs + program->outputs) + 4.0 * program->length) / LANES;
}
