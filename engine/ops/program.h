// An elementwise program held as data. The same one serves as a fused elementwise op, as a
// product's epilogue and as an edit of a step's rows, and gives the same bits in each.
//
// It has no pointers, so it can be copied to a device as it is. Registers 0 to inputs - 1 hold the
// inputs, and instruction i writes register LT_PROGRAM_INPUTS + i. Everything is float32, rounded
// after each instruction.
#ifndef LT_OPS_PROGRAM_H
#define LT_OPS_PROGRAM_H

#include <stdint.h>

// X(constant, name, arguments). Each means what PyTorch's does, NaN and infinities included. A
// comparison gives 1 or 0, `where` takes any non-zero as true, and multiply_add rounds twice. The
// bitwise functions take the int32 that a float truncates to, or 0 if there is none.
//
// `uniform` is ours: a hash of its arguments' bits, as a number between 0 and 1 exclusive. From a
// state of 0, each argument in turn is added with LT_UNIFORM_STEP, and MurmurHash3's finaliser
// mixes the sum. The result is (the top 23 bits + 0.5) / 2^23, or NaN if an argument is NaN.
#define LT_FUNCTIONS(X)                  \
    X(IDENTITY, "identity", 1)           \
    X(NEGATE, "negate", 1)               \
    X(ABS, "abs", 1)                     \
    X(SQRT, "sqrt", 1)                   \
    X(EXP, "exp", 1)                     \
    X(LOG, "log", 1)                     \
    X(LOG1P, "log1p", 1)                 \
    X(SIN, "sin", 1)                     \
    X(COS, "cos", 1)                     \
    X(FLOOR, "floor", 1)                 \
    X(ROUND, "round", 1)                 \
    X(TANH, "tanh", 1)                   \
    X(SIGMOID, "sigmoid", 1)             \
    X(RELU, "relu", 1)                   \
    X(SILU, "silu", 1)                   \
    X(HARDSWISH, "hardswish", 1)         \
    X(GELU, "gelu", 1)                   \
    X(GELU_TANH, "gelu_tanh", 1)         \
    X(ADD, "add", 2)                     \
    X(SUBTRACT, "subtract", 2)           \
    X(MULTIPLY, "multiply", 2)           \
    X(DIVIDE, "divide", 2)               \
    X(FLOOR_DIVIDE, "floor_divide", 2)   \
    X(REMAINDER, "remainder", 2)         \
    X(POWER, "power", 2)                 \
    X(MAXIMUM, "maximum", 2)             \
    X(MINIMUM, "minimum", 2)             \
    X(LESS, "less", 2)                   \
    X(LESS_EQUAL, "less_equal", 2)       \
    X(GREATER, "greater", 2)             \
    X(GREATER_EQUAL, "greater_equal", 2) \
    X(EQUAL, "equal", 2)                 \
    X(NOT_EQUAL, "not_equal", 2)         \
    X(BITWISE_AND, "bitwise_and", 2)     \
    X(BITWISE_OR, "bitwise_or", 2)       \
    X(UNIFORM, "uniform", 3)             \
    X(MULTIPLY_ADD, "multiply_add", 3)   \
    X(WHERE, "where", 3)

#define LT_UNIFORM_STEP 0x9e3779b9U
#define LT_UNIFORM_FIRST_FACTOR 0x85ebca6bU
#define LT_UNIFORM_SECOND_FACTOR 0xc2b2ae35U

#define LT_FUNCTION_CONSTANT(constant, name, arguments) LT_FN_##constant,
typedef enum {
    LT_FUNCTIONS(LT_FUNCTION_CONSTANT) LT_FUNCTION_COUNT,
    LT_FN_CONSTANT = LT_FUNCTION_COUNT, // an instruction that loads its `constant`
} lt_function;

enum { LT_PROGRAM_INPUTS = 6, LT_PROGRAM_INSTRUCTIONS = 26, LT_PROGRAM_OUTPUTS = 4 };

typedef struct {
    uint8_t function;     // an lt_function
    uint8_t arguments[3]; // registers
    float constant;
} lt_instruction;

typedef struct {
    uint8_t inputs, outputs, length, unused;
    uint8_t results[LT_PROGRAM_OUTPUTS]; // the register of each output
    lt_instruction code[LT_PROGRAM_INSTRUCTIONS];
} lt_program;

const char *lt_function_name(lt_function function);
int lt_function_arguments(lt_function function);

// Each appends an instruction and returns its register, or -1 when the program is full or an
// argument is -1. Arguments that the function does not take are 0.
int lt_program_apply(lt_program *program, lt_function function, int a, int b, int c);
int lt_program_constant(lt_program *program, float value);

#endif
