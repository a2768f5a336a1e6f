#include "cli/harvest/part.h"

#include "cli/flags.h"
#include "cli/formats/text.h"

#include <stdlib.h>
#include <string.h>

#define KUBERNETES_INDEX "JOB_COMPLETION_INDEX"
#define ARRAY_TASK "SLURM_ARRAY_TASK_ID"
// Only srun sets this. SLURM_NTASKS is also set in a batch script, which runs just once.
#define STEP_TASKS "SLURM_STEP_NUM_TASKS"

static bool parse_number(const char *text, int64_t *number) {
    uint64_t parsed;
    bool valid = cli_parse_unsigned(cli_trimmed(text, strlen(text)), &parsed);
    *number = (int64_t)parsed;
    return valid && parsed <= INT32_MAX;
}

static bool is_set(const char *name) {
    const char *value = getenv(name);
    return value && *value;
}

static lt_code read_variable(const char *name, int64_t *number, lt_error *err) {
    const char *value = getenv(name);
    if (value && parse_number(value, number))
        return LT_OK;
    return lt_fail(err, LT_INVALID_ARGUMENT, "--part auto needs a number in %s, which is %s", name,
                   value ? CLI_FORMAT("'%s'", value) : "not set");
}

// A process's place among those that the scheduler starts.
typedef struct {
    int64_t index, count;
} rank;

static lt_code read_kubernetes(int64_t parts, rank *pod, lt_error *err) {
    if (parts == 0)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "Kubernetes does not tell a pod how many parts there are; give --part "
                       "auto/N, with the Job's completions as N");
    pod->count = parts;
    return read_variable(KUBERNETES_INDEX, &pod->index, err);
}

// `wanted` is the number of tasks that the whole harvest has, or 0 to take the array for the whole.
static lt_code read_slurm_array(int64_t wanted, rank *task, lt_error *err) {
    int64_t id, first, last, count;
    LT_TRY(read_variable(ARRAY_TASK, &id, err));
    LT_TRY(read_variable("SLURM_ARRAY_TASK_MIN", &first, err));
    LT_TRY(read_variable("SLURM_ARRAY_TASK_MAX", &last, err));
    LT_TRY(read_variable("SLURM_ARRAY_TASK_COUNT", &count, err));
    if (wanted > 0 && count != wanted) { // some parts run again, under their own numbers
        *task = (rank){id, wanted};
        if (last < wanted)
            return LT_OK;
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "the array goes up to %lld, and --part needs tasks from 0 to %lld; give "
                       "--array all of those, or some",
                       (long long)last, (long long)wanted - 1);
    }
    // SLURM_ARRAY_TASK_STEP is no help: it is 1 for --array=0,4,8.
    int64_t step = count > 1 ? (last - first) / (count - 1) : 1;
    if (step < 1 || first + step * (count - 1) != last || id < first || (id - first) % step != 0)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "the array's %lld tasks from %lld to %lld are not evenly spaced; give "
                       "--array a range, or --part auto/N to run some of N parts",
                       (long long)count, (long long)first, (long long)last);
    *task = (rank){(id - first) / step, count};
    return LT_OK;
}

// Each task of an array may have srun start several processes, and each of those is a part.
static lt_code read_slurm(int64_t parts, rank *process, lt_error *err) {
    rank in_step = {0, 1}, in_array = {0, 1};
    if (is_set(STEP_TASKS)) {
        LT_TRY(read_variable(STEP_TASKS, &in_step.count, err));
        LT_TRY(read_variable("SLURM_PROCID", &in_step.index, err));
    }
    bool fits = in_step.count > 0 && parts % in_step.count == 0;
    if (fits && is_set(ARRAY_TASK))
        LT_TRY(read_slurm_array(parts / in_step.count, &in_array, err));
    *process =
        (rank){in_array.index * in_step.count + in_step.index, in_array.count * in_step.count};
    if (fits && (parts == 0 || parts == process->count))
        return LT_OK;
    return lt_fail(err, LT_INVALID_ARGUMENT, "srun's %lld tasks do not make --part's %lld parts",
                   (long long)in_step.count, (long long)parts);
}

static lt_code ask_scheduler(int64_t parts, rank *process, lt_error *err) {
    bool kubernetes = is_set(KUBERNETES_INDEX), slurm = is_set(ARRAY_TASK) || is_set(STEP_TASKS);
    if (kubernetes && slurm)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "--part auto finds both " KUBERNETES_INDEX " and Slurm's variables; unset "
                       "the one that is not meant, or give --part I/N");
    if (!kubernetes && !slurm)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "--part auto finds none of " KUBERNETES_INDEX ", " ARRAY_TASK
                       " and " STEP_TASKS "; run it in an Indexed Job, in a Slurm array or under "
                       "srun, or give --part I/N");
    return kubernetes ? read_kubernetes(parts, process, err) : read_slurm(parts, process, err);
}

lt_code cli_part_parse(const char *text, cli_part *part, lt_error *err) {
    const char *slash = strchr(text, '/'), *index = cli_trimmed(text, strcspn(text, "/"));
    bool automatic = strcmp(index, "auto") == 0;
    rank given = {0};
    bool has_count = slash && parse_number(slash + 1, &given.count) && given.count > 0;
    if (automatic ? slash && !has_count : !has_count || !parse_number(index, &given.index))
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "--part takes I/N as in 0/8, auto/N or auto, not '%s'", text);
    if (automatic)
        LT_TRY(ask_scheduler(given.count, &given, err));
    if (given.count > CLI_MOST_PARTS)
        return lt_fail(err, LT_INVALID_ARGUMENT, "--part allows %d parts, not %lld", CLI_MOST_PARTS,
                       (long long)given.count);
    if (given.index >= given.count)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "--part %s: there is no part %lld of %lld; they count from 0 to %lld", text,
                       (long long)given.index, (long long)given.count, (long long)given.count - 1);
    *part = (cli_part){(int)given.index, (int)given.count};
    return LT_OK;
}
