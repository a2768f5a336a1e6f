// The kernels that run programs: map and gate.
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/program.h"
#include "cpu/kernels/walk.h"

typedef struct {
    const lt_program *program;
    float *data[WALK_TENSORS]; // the outputs, then the inputs
    walk tensors;
} mapping;

static void map_range(void *argument, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const mapping *map = argument;
    for (cursor at = walk_from(&map->tensors, begin, end); walk_on(&at);) {
        strided runs[WALK_TENSORS];
        for (int i = 0; i < map->tensors.count; i++)
            runs[i] = (strided){map->data[i] + at.offsets[i], map->tensors.steps[i]};
        run_program(map->program, runs + map->program->outputs, runs, at.length);
    }
}

static lt_code map_call(lt_backend *backend, const lt_call *call, const lt_program *program) {
    const lt_tensor *tensors[WALK_TENSORS] = {&call->outputs[0]};
    mapping map;
    map.program = program;
    int count = program->outputs + program->inputs;
    for (int i = 0; i < count; i++) {
        tensors[i] = i < program->outputs ? &call->outputs[i] : &call->inputs[i - program->outputs];
        map.data[i] = tensors[i]->buffer->data;
    }
    walk_axes(&map.tensors, tensors, count, ~0U);
    lt_cpu_split(lt_cpu_of(backend), map.tensors.elements, program_cycles(program), map_range,
                 &map);
    return LT_OK;
}

lt_code KERNEL(MAP)(lt_backend *backend, const lt_call *call, lt_error *err) {
    (void)err;
    return map_call(backend, call, call->attributes);
}

lt_code KERNEL(GATE)(lt_backend *backend, const lt_call *call, lt_error *err) {
    (void)err;
    const lt_gate_attributes *how = call->attributes;
    lt_program program = {.inputs = 2, .outputs = 1};
    int activated = lt_program_apply(&program, how->activation, 0, 0, 0);
    program.results[0] = (uint8_t)lt_program_apply(&program, LT_FN_MULTIPLY, activated, 1, 0);
    return map_call(backend, call, &program);
}
