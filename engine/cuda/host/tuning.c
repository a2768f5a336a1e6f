#include "cuda/host/tuning.h"

#include "base/util.h"

#include <stdlib.h>
#include <string.h>

#define VARIABLE "LAYERTAP_CUDA_TUNING"

// A setting's candidates are in rising order.
static lt_code set(int *field, const char *name, const char *text, const int *candidates, int count,
                   lt_error *err) {
    char *end;
    const long value = strtol(text, &end, 10);
    if (end == text || *end || value < candidates[0] || value > candidates[count - 1])
        return lt_fail(err, LT_INVALID_ARGUMENT, VARIABLE ": %s is a number from %d to %d", name,
                       candidates[0], candidates[count - 1]);
    *field = (int)value;
    return LT_OK;
}

static lt_code apply(lt_cuda_tuning *tuning, char *setting, lt_error *err) {
    const char *given = strsep(&setting, "=");
#define SET(name, usual, workload, ...)                                                            \
    if (strcmp(given, #name) == 0) {                                                               \
        static const int candidates[] = {__VA_ARGS__};                                             \
        return set(&tuning->name, #name, setting ? setting : "", candidates, LT_COUNT(candidates), \
                   err);                                                                           \
    }
    LT_CUDA_TUNABLES(SET)
#define NAME(name, ...) " " #name
    return lt_fail(err, LT_INVALID_ARGUMENT, VARIABLE " has no \"%.40s\"; it has%s", given,
                   LT_CUDA_TUNABLES(NAME));
}

lt_code lt_cuda_read_tuning(lt_cuda_tuning *tuning, lt_error *err) {
#define DEFAULT(name, usual, ...) .name = (usual),
    *tuning = (lt_cuda_tuning){LT_CUDA_TUNABLES(DEFAULT)};
    const char *given = getenv(VARIABLE);
    if (!given || !*given)
        return LT_OK;
    char *settings = strdup(given), *rest = settings;
    lt_code code = settings ? LT_OK : lt_fail_memory(err);
    while (rest && code == LT_OK)
        code = apply(tuning, strsep(&rest, ","), err);
    free(settings);
    return code;
}
