#include "model/sites.h"

const lt_point_facts lt_points[LT_POINT_COUNT] = {
#define LT_POINT(name, its_stage, ...) {.stage = LT_STAGE_##its_stage, __VA_ARGS__},
#include "model/points.h"
};
