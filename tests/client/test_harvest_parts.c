// harvest --part: shares that make up one harvest, with nothing but a folder in common. The Python
// client's test_harvest_parts.py reads them back.
#include "cli/harvest/part.h"
#include "harness.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

TestSuite(harvest_parts, .init = enter_with_server, .fini = leave_scratch);

#define HARVEST "layertap harvest -c 'rows: layers.1.layer_output' "
#define PART_1 "out/part-00001-of-00003"

static int64_t member(json_t *summary, const char *key) {
    return json_integer_value(at(summary, key));
}

// Expects the tensor of each part's only shard to be the next bytes of the whole harvest's.
static void expect_parts_to_join(const char *name, int parts) {
    const cli_array whole = load(CLI_FORMAT("whole/shard-00000.safetensors:%s", name));
    int64_t offset = 0;
    for (int i = 0; i < parts; i++) {
        const cli_array part =
            load(CLI_FORMAT("out/part-%05d-of-%05d/shard-00000.safetensors:%s", i, parts, name));
        const int64_t count = cli_array_count(&part);
        cr_assert_leq(offset + count, cli_array_count(&whole), "%s", name);
        cr_expect_arr_eq(part.data, (const int32_t *)whole.data + offset, count * sizeof(int32_t),
                         "%s of part %d", name, i);
        offset += count;
    }
    cr_expect_eq(offset, cli_array_count(&whole), "%s", name);
}

// Prompt i has i ids, so equal shares of the prompts would be far from equal in rows.
Test(harvest_parts, share_the_rows_evenly_and_equal_one_harvest) {
    succeed("for i in {1..40}; do echo \"[$(seq -s, $i)]\"; done >p.jsonl");
    const int64_t rows = member(parse(succeed(HARVEST "p.jsonl -o whole --json")), "rows");
    for (int i = 2; i >= 0; i--) {
        const char *planned = succeed(HARVEST "p.jsonl --part %d/3 --json --dry-run", i);
        const char *done =
            succeed(HARVEST "p.jsonl -o out --part %d/3 --json --batch %d", i, i + 1);
        cr_expect_str_eq(planned, done);
        cr_expect_leq(llabs(member(parse(done), "rows") - rows / 3), 40, "%s", done);
    }
    expect_parts_to_join("rows", 3);
    for (const char *const *name = (const char *[]){"index.prompt", "index.position", "index.token",
                                                    "prompts.ids", "prompts.lengths", NULL};
         *name; name++)
        expect_parts_to_join(*name, 3);
}

Test(harvest_parts, resume_alone) {
    succeed("seq 100 189 >p.txt;" HARVEST
            "p.txt --shard-size 2K --part 1/3 -o out; cp -r out whole");
    succeed("cd " PART_1 "; rm harvest.json shard-0000[2-9].*; touch .lock "
            "shard-00002.safetensors.0badf00d.partial");
    json_t *summary = parse(succeed(HARVEST "p.txt --shard-size 2K --part 1/3 -o out --json"));
    cr_expect_eq(member(summary, "first_prompt"), 30);
    cr_expect_eq(member(summary, "prompts"), 30);
    cr_expect(member(summary, "resumed_prompts") > 0 && member(summary, "resumed_prompts") < 30);
    succeed("diff -r whole out");
}

Test(harvest_parts, keep_to_the_plan_of_the_first) {
    succeed("seq 30 >p.txt; seq 2 31 >q.txt;" HARVEST "p.txt --part 0/3 -o out; cp -r out before");
    lt_test_server rounder;
    cr_assert(lt_test_server_start(&rounder, fixture->folder, LT_FLAGS("--dtype", "bfloat16")));
    expect_failure(2, "is of another model",
                   CLI_FORMAT(HARVEST "p.txt --part 1/3 -o out -s %s", rounder.address));
    cr_expect_eq(lt_test_server_stop(&rounder), 0);
    expect_failure(2, "has 3 parts", HARVEST "p.txt --part 1/4 -o out");
    expect_failure(2, "has another request", HARVEST "p.txt --part 1/3 -o out --dtype float16");
    expect_failure(2, "is of another dataset", HARVEST "q.txt --part 1/3 -o out");
    expect_failure(2, "holds a harvest in parts", HARVEST "p.txt -o out");
    succeed("diff -r before out");

    expect_failure(2, "another part",
                   "cp -r out/part-00000-of-00003 " PART_1 ";" HARVEST "p.txt --part 1/3 -o out");
    expect_failure(2, "harvest-parts/2",
                   "sed -i s,parts/1,parts/2, out/parts.json;" HARVEST "p.txt --part 2/3 -o out");
    expect_failure(2, "not in parts",
                   HARVEST "p.txt -o whole >log;" HARVEST "p.txt --part 0/3 -o whole");
}

Test(harvest_parts, pin_nothing_when_the_command_is_wrong) {
    succeed("seq 30 >p.txt; : >none.txt");
    expect_failure(2, "layer_outptu",
                   "layertap harvest p.txt -c layers.1.layer_outptu --part 1/3 -o out");
    expect_failure(2, "not a pipe", HARVEST "- --part 1/3 -o out <p.txt");
    expect_failure(2, "holds no prompts", HARVEST "none.txt --part 1/3 -o out");
    cr_expect_neq(access("out", F_OK), 0);
}

Test(harvest_parts, wait_for_an_earlier_process_of_the_same_part) {
    succeed("seq 30 >p.txt; mkdir -p " PART_1);
    int lock = open(PART_1 "/.lock", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    cr_assert_eq(flock(lock, LOCK_EX), 0);
    pid_t harvest = launch(HARVEST "p.txt --part 1/3 -o out >log 2>&1");
    await_success("grep -q 'waiting for another process' log");
    succeed(HARVEST "p.txt --part 2/3 -o out");
    cr_expect_str_eq(succeed("ls " PART_1), "");
    close(lock);
    cr_expect_eq(await_exit(harvest), 0, "%s", read_text("log"));
    cr_expect_eq(access(PART_1 "/harvest.json", F_OK), 0);
}

// The first process waits for a frozen server while a second writes all of the part. Removing the
// first's lock file stands for a file system without locks.
static int finish_after_a_rival(const char *rival_flags) {
    lt_test_server frozen;
    cr_assert(lt_test_server_start(&frozen, fixture->folder, LT_FLAGS("--log", "requests")));
    succeed("rm -rf out rival log; mkdir -p " PART_1 "; touch " PART_1 "/harvest.json.0.partial");
    int lock = open(PART_1 "/.lock", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    cr_assert_eq(flock(lock, LOCK_EX), 0);
    pid_t first = launch(CLI_FORMAT(
        HARVEST "p.txt --part 1/3 --shard-size 2K -o out -s %s >log 2>&1", frozen.address));
    await_success("grep -q 'waiting for another process' log");
    kill(frozen.pid, SIGSTOP);
    close(lock);
    await_success("test ! -e " PART_1 "/harvest.json.0.partial");
    succeed("rm " PART_1 "/.lock;" HARVEST "p.txt --part 1/3 -o out %s && cp -r out rival",
            rival_flags);
    kill(frozen.pid, SIGCONT);
    int status = await_exit(first);
    cr_expect_eq(lt_test_server_stop(&frozen), 0);
    succeed("diff -r rival out");
    return status;
}

Test(harvest_parts, leave_one_sequence_of_shards_where_locks_do_not_work) {
    succeed("seq 100 189 >p.txt");
    cr_expect_eq(finish_after_a_rival("--shard-size 2K"), 0, "%s", read_text("log"));
    cr_expect_neq(finish_after_a_rival("--shard-size 3K"), 0);
    expect_text(read_text("log"), "another harvest, with other flags or prompts");
}

#define ARRAY(id, first, last, count)                                                         \
    "SLURM_ARRAY_TASK_ID=" #id " SLURM_ARRAY_TASK_MIN=" #first " SLURM_ARRAY_TASK_MAX=" #last \
    " SLURM_ARRAY_TASK_COUNT=" #count " "
#define STEP(rank, tasks) "SLURM_PROCID=" #rank " SLURM_STEP_NUM_TASKS=" #tasks " "

Test(harvest_parts, follow_the_schedulers_variables) {
    static const char *const VARIABLES[] = {"JOB_COMPLETION_INDEX",   "SLURM_ARRAY_TASK_ID",
                                            "SLURM_ARRAY_TASK_MIN",   "SLURM_ARRAY_TASK_MAX",
                                            "SLURM_ARRAY_TASK_COUNT", "SLURM_PROCID",
                                            "SLURM_STEP_NUM_TASKS",   "SLURM_NTASKS"};
    static const struct {
        const char *variables, *flag, *outcome; // the part, or words of the error
    } CASES[] = {
        {"", "3/8", "3/8"},
        {"JOB_COMPLETION_INDEX=5", "3/8", "3/8"},
        {"JOB_COMPLETION_INDEX=5", "auto/8", "5/8"},
        {ARRAY(2, 0, 7, 8), "auto", "2/8"},
        {ARRAY(8, 1, 8, 8), "auto", "7/8"},
        {ARRAY(8, 1, 8, 8), "auto/8", "7/8"},
        {ARRAY(4, 0, 8, 3), "auto", "1/3"},
        {ARRAY(7, 3, 7, 2), "auto/16", "7/16"},
        {STEP(2, 4), "auto", "2/4"},
        {ARRAY(1, 0, 2, 3) STEP(1, 2), "auto", "3/6"},
        {ARRAY(2, 2, 2, 1) STEP(1, 2), "auto/6", "5/6"},
        {"", "8/8", "count from 0 to 7"},
        {"", "0/0", "takes I/N"},
        {"", "-1/8", "takes I/N"},
        {"", "3", "takes I/N"},
        {"", "1/2/3", "takes I/N"},
        {"", "auto/", "takes I/N"},
        {"", "0/99999999999999999999", "takes I/N"},
        {"", "0/100001", "allows 100000 parts"},
        {"SLURM_NTASKS=4 SLURM_PROCID=0", "auto", "finds none"},
        {"JOB_COMPLETION_INDEX=5", "auto", "the Job's completions"},
        {"JOB_COMPLETION_INDEX=x", "auto/8", "JOB_COMPLETION_INDEX, which is 'x'"},
        {"JOB_COMPLETION_INDEX=8", "auto/8", "no part 8 of 8"},
        {"JOB_COMPLETION_INDEX=0 " STEP(0, 2), "auto/2", "finds both"},
        {ARRAY(1, 0, 5, 3), "auto", "not evenly spaced"},
        {ARRAY(0, 0, 7, 8), "auto/4", "the array goes up to 7"},
        {STEP(0, 4), "auto/6", "do not make"},
    };
    for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++) {
        for (size_t j = 0; j < sizeof VARIABLES / sizeof *VARIABLES; j++)
            unsetenv(VARIABLES[j]);
        char *rest = CLI_FORMAT("%s", CASES[i].variables);
        for (char *setting; (setting = strtok_r(rest, " ", &rest));)
            setenv(cli_substring(setting, strcspn(setting, "=")), strchr(setting, '=') + 1, true);
        cli_part part;
        lt_error err;
        if (cli_part_parse(CASES[i].flag, &part, &err) == LT_OK)
            cr_expect_str_eq(CLI_FORMAT("%d/%d", part.index, part.count), CASES[i].outcome);
        else
            expect_text(err.message, CASES[i].outcome);
    }
}
