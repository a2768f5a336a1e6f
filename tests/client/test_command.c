// describe, tokens, trace and generate, held to transformers' values.
#include "harness.h"

#include <signal.h>

TestSuite(command, .init = enter_with_server, .fini = leave_scratch);

static void expect_ids(json_t *list, const char *member, const int32_t *want, int count) {
    cr_assert_eq(json_array_size(list), (size_t)count);
    for (int i = 0; i < count; i++)
        cr_expect_eq(json_integer_value(at(list, CLI_FORMAT("%d%s", i, member))), want[i]);
}

Test(command, describes_and_tokenizes) {
    const char *table = succeed("layertap describe");
    expect_text(table, "4 blocks, hidden 32");
    expect_text(table, "layers.*.self_attn.attention_probabilities");
    expect_text(succeed("layertap describe c_fc.weight"), "transformer.h.0.mlp.c_fc.weight");
    expect_text(succeed("layertap describe --limits"), "max_runs");
    cr_expect_eq(json_integer_value(at(parse(succeed("layertap describe --json")), "vocab_size")),
                 VOCABULARY);

    json_t *tokens = parse(succeed("layertap tokens --json \"$TEXT\""));
    expect_ids(at(tokens, "ids"), "", fixture->prompt, fixture->prompt_length);
    expect_text(succeed("layertap tokens --ids %d", fixture->prompt[0]),
                json_string_value(at(tokens, "pieces.0")));
}

// The server is no proxy, so a client that took it for one would fail.
Test(command, uses_no_proxy_for_this_machine) {
    expect_text(succeed("no_proxy= https_proxy=http://$LAYERTAP_ADDRESS layertap describe"),
                "4 blocks");
}

Test(command, writes_edited_captures_to_safetensors) {
    const char *table =
        succeed("layertap trace \"$TEXT\" --capture 'layers.*.layer_output[-1]' "
                "--edit 'layers.1.layer_output[3:6] = x * 0.5 + v' --operand v=v.npy "
                "-c 'out: logits[[5, -1]]' --out acts.safetensors");
    expect_text(table, "layers.3.layer_output[-1]  float32  [32]");
    expect_close(last_row("layers.0.layer_output"),
                 load("acts.safetensors:layers.0.layer_output[-1]").data);
    expect_close(lt_fixture_edited(fixture, "layers.1.layer_output"),
                 load("acts.safetensors:out").data);
    lt_expected unedited = last_row("layers.3.layer_output");
    cr_expect_gt(
        lt_expected_error(&unedited, load("acts.safetensors:layers.3.layer_output[-1]").data),
        1e-3);
    cr_expect_str_eq(succeed("ls"), "acts.safetensors\nv.npy\n");
}

Test(command, names_each_block_as_its_wildcard_was_spelt) {
    succeed("layertap trace \"$TEXT\" -c 'blocks.*.hook_resid_post[-1]' "
            "-c 'transformer.h[1:3].output[-1]' -c 'layers[[0, 2]].layer_output[-1]' "
            "-c 'layers.2.layer_output[-1:]' -c 'layers[2].layer_output[-1]' -o acts.safetensors");
    const char *names[] = {"blocks.2.hook_resid_post[-1]", "transformer.h.2.output[-1]",
                           "layers.2.layer_output[-1]", "layers.2.layer_output[-1:]",
                           "layers[2].layer_output[-1]"};
    for (int i = 0; i < LT_COUNT(names); i++)
        expect_close(last_row("layers.2.layer_output"),
                     load(CLI_FORMAT("acts.safetensors:%s", names[i])).data);
}

Test(command, stacks_runs_and_blocks_in_npy) {
    write_text("p.csv", CLI_FORMAT("text\nanother\n\"%s\"\n", fixture->text));
    succeed("layertap trace --prompts p.csv -c 'layers.*.layer_output[-1]' -o all.npy");
    cli_array all = load("all.npy");
    cr_assert_str_eq(cli_format_shape(all.rank, all.shape), "[2, 4, 32]");
    for (int block = 0; block < LAYERS; block++)
        expect_close(last_row(CLI_FORMAT("layers.%d.layer_output", block)),
                     (const float *)all.data + (LAYERS + block) * HIDDEN);
    expect_failure(2, "rising order", "layertap trace a -c 'layers[[2, 0]].layer_output'");
    expect_failure(2, "rising order", "layertap trace a -c 'layers[::-1].layer_output'");
    expect_failure(2, "each once", "layertap trace a -c 'layers[[3, -1]].layer_output'");
    expect_failure(2, "write .safetensors", "layertap trace a -c logits -c input_ids -o two.npy");
}

Test(command, prints_json_and_predictions) {
    json_t *run = at(parse(succeed("layertap trace \"$TEXT\" --json -c logits "
                                   "-c 'layers.0.self_attn.attention_scores[0, 0, 1]'")),
                     "runs.0");
    lt_expected logits = lt_fixture_value(fixture, "logits");
    bool logits_first = strcmp(json_string_value(at(run, "values.0.name")), "logits") == 0;
    expect_close(logits,
                 numbers(at(run, CLI_FORMAT("values.%d.data", !logits_first)), logits.count));
    cr_expect_str_eq(json_string_value(at(run, CLI_FORMAT("values.%d.data", logits_first))),
                     "-Infinity");
    expect_text(succeed("layertap trace \"$TEXT\" | grep -A1 '^next token'"),
                CLI_FORMAT(" %d ", fixture->greedy[0]));
}

Test(command, patches_from_a_source) {
    succeed("layertap trace 'other words' --source good=\"$TEXT\" -c 'logits[-1]' -o l.npy "
            "-e 'layers.3.layer_output[-1] = good'");
    expect_close(last_row("logits"), load("l.npy").data);
}

Test(command, reads_requests_from_json) {
    succeed("mkdir in && cp v.npy in");
    write_text(
        "in/r.json",
        CLI_FORMAT(
            "{\"runs\": [{\"name\": \"a\", \"text\": \"%s\", \"edits\": "
            "[\"layers.1.layer_output[3:6] = x * half + v\"], \"captures\": [{\"path\": "
            "\"logits[[5, -1]]\", \"dtype\": \"DTYPE_FLOAT32\"}]},\n"
            "{\"text\": \"%s\", \"generation\": {\"maxNewTokens\": 10.0, \"ignore_eos\": true, "
            "\"seed\": \"18446744073709551615\"}},\n"
            "{\"tokens\": {\"ids\": [1, 2]}, \"operands\": {\"w\": [1, 2]}, \"captures\": "
            "[\"s: sum(w * half)\"]}],\n"
            "\"operands\": {\"v\": \"v.npy\", \"half\": {\"shape\": [], \"data\": "
            "\"AAAAPw==\"}}}",
            fixture->text, fixture->text));
    succeed("rm v.npy");
    json_t *runs = at(parse(succeed("layertap trace --request in/r.json --json")), "runs");
    expect_close(lt_fixture_edited(fixture, "layers.1.layer_output"),
                 numbers(at(runs, "0.values.0.data"), 2 * VOCABULARY));
    expect_ids(at(runs, "1.tokens"), ".id", fixture->greedy, LT_FIXTURE_NEW_TOKENS);
    cr_expect_eq(json_real_value(at(runs, "2.values.0.data")), 1.5);
}

Test(command, generates_plain_and_edited) {
    const char *flags = "\"$TEXT\" -n 10 --ignore-eos -e 'layers.1.layer_output[-1:] = x + v' "
                        "--operand v=v.npy";
    json_t *runs = at(parse(succeed("layertap generate %s --compare --json", flags)), "runs");
    expect_ids(at(runs, "0.tokens"), ".id", fixture->greedy, LT_FIXTURE_NEW_TOKENS);
    expect_ids(at(runs, "1.tokens"), ".id", fixture->steered, LT_FIXTURE_NEW_TOKENS);
    cr_expect(!json_equal(at(runs, "0.text"), at(runs, "1.text")));
    expect_text(succeed("layertap generate %s --compare | head -1 | tr -s ' '", flags),
                "plain │ edited");

    const char *streamed = succeed("layertap generate %s -c 'logits[-1:]' -o l.npy", flags);
    cr_expect(strncmp(streamed, fixture->text, strlen(fixture->text)) == 0, "%s", streamed);
    expect_close(lt_fixture_generated(fixture, "steered.logits"), load("l.npy").data);

    runs =
        at(parse(succeed("layertap generate a a -t 2 --seed 7 -e 'logits = x' --compare --json")),
           "runs");
    cr_expect(json_equal(at(runs, "0.text"), at(runs, "1.text")), "a pair shares its seed");
    cr_expect(!json_equal(at(runs, "0.text"), at(runs, "2.text")), "and two prompts do not");
}

Test(command, shows_ids_where_there_is_no_tokenizer) {
    lt_fixture *bare = lt_fixture_open("qwen3");
    const char *ids = "";
    for (int i = 0; i < bare->prompt_length; i++)
        ids = CLI_FORMAT("%s%d ", ids, bare->prompt[i]);
    cr_expect_str_eq(succeed("layertap generate -m '%s' --ids '%s' -n 1", bare->folder, ids),
                     CLI_FORMAT("%s%d\n", ids, bare->greedy[0]));
    expect_text(succeed("layertap lens -m '%s' --ids '%s' -l -1 --positions -1", bare->folder, ids),
                CLI_FORMAT("#%d ", bare->greedy[0]));
    lt_fixture_close(bare);
}

Test(command, states_shapes_in_a_dry_run) {
    const char *table = succeed("layertap trace \"$TEXT\" -c 'layers.*.layer_output' --dtype "
                                "float16 --dry-run -o a.safetensors");
    expect_text(table, "float16  [11, 32]    704");
    expect_text(table, "4 values, 2.8 KiB");
    cr_expect_str_eq(succeed("ls"), "v.npy\n");
    json_t *plan = parse(succeed("layertap generate \"$TEXT\" -n 5 -c logits --dry-run --json"));
    cr_expect_eq(json_integer_value(at(plan, "bytes")), (11 + 4) * VOCABULARY * 4);
    expect_failure(2, "layer_output", "layertap trace a -c layers.0.layer_outptu --dry-run");
}

Test(command, escapes_tokens_in_every_output) {
    static const char *const COMMANDS[] = {
        "tokens", "tokens --json", "trace", "generate -n 1", "generate -n 1 -e logits=x --compare",
        "lens",   "attention -l 0"};
    for (int i = 0; i < LT_COUNT(COMMANDS); i++) {
        const char *out = succeed("layertap %s $'a\\e]0;b\\a\\r'", COMMANDS[i]);
        cr_expect(!strpbrk(out, "\033\a\r") && strstr(out, "1b"), "%s: %s", COMMANDS[i], out);
    }
}

Test(command, a_failed_run_leaves_the_old_file) {
    write_text("kept.npy", "old");
    expect_failure(9, "too large",
                   "layertap trace a -c 'logits -> x + 70000' --dtype float16 -o kept.npy");
    expect_failure(9, "NaN",
                   "layertap generate a -e 'logits = sqrt(x - 1e9)' -c logits -o kept.npy");
    cr_expect_str_eq(read_text("kept.npy"), "old");
    expect_failure(1, "cannot write kept.npy",
                   "trap '' XFSZ; ulimit -f 1; layertap trace \"$TEXT\" -c logits -o kept.npy 2>&1 "
                   ">/dev/null | sed \"s|$PWD/||\" >&2");
    cr_expect_str_eq(succeed("cat kept.npy; ls"), "oldkept.npy\nv.npy\n");
    expect_failure(1, "standard output", "layertap tokens a >/dev/full");
}

Test(command, ends_with_the_code_of_each_refusal) {
    expect_failure(2, "layer_output", "layertap trace a -c layers.0.layer_outptu");
    expect_failure(2, "empty", "layertap trace ''");
    expect_failure(2, "331", "layertap trace --ids 1,331");
    expect_failure(2, "32", "layertap trace a -e 'layers.0.layer_output = v' --operand v=[1,2]");
    expect_failure(2, "no path has 'nothing'", "layertap describe nothing");
    expect_failure(2, "other", "layertap trace a -s $LAYERTAP_ADDRESS -m other");
    expect_failure(2, "not other", "layertap describe -s $LAYERTAP_ADDRESS -m other");
    expect_failure(8, "max_stop_strings", "layertap generate a $(seq -f '--stop=%g' 100)");
    expect_failure(5, "unix:absent", "layertap tokens a -s unix:absent --retries 0");
    kill(server.pid, SIGSTOP);
    expect_failure(10, "0.2 s", "layertap tokens a --timeout 0.2");
    kill(server.pid, SIGCONT);
}

Test(command, each_prompt_has_a_seed_of_its_own_that_repeats_it) {
    // SplitMix64's outputs from the state mix(7), worked out in Python's integers.
    static const char *const SEEDS[] = {"7", "9672475392221035855", "5573481420429128725"};
    json_t *runs = at(parse(succeed("layertap generate a a a -t 2 -n 8 --seed 7 --json")), "runs");
    for (int i = 0; i < LT_COUNT(SEEDS); i++) {
        json_t *run = json_array_get(runs, (size_t)i);
        cr_expect_str_eq(json_string_value(at(run, "seed")), SEEDS[i]);
        json_t *alone = parse(succeed("layertap generate a -t 2 -n 8 --seed %s --json", SEEDS[i]));
        cr_expect(json_equal(at(run, "tokens"), at(alone, "runs.0.tokens")));
    }
}

Test(command, refuses_what_would_change_nothing) {
    expect_failure(2, "--top-p 0", "layertap generate a -t 1 --top-p 0");
    expect_failure(2, "the same tokens", "layertap patch ab ab --answer c --raw");
    expect_failure(2, "the same tokens", "layertap attribute ab ab --answer c --raw");
    static const char *const SAMPLINGS[][2] = {{"top_k does nothing", "\"top_k\": 5"},
                                               {"top_p does nothing", "\"top_p\": 0.9"},
                                               {"top_p of 0", "\"top_p\": 0, \"temperature\": 1"}};
    for (int i = 0; i < LT_COUNT(SAMPLINGS); i++)
        expect_failure(2, SAMPLINGS[i][0],
                       CLI_FORMAT("layertap trace --request - <<<'{\"runs\": [{\"text\": \"a\", "
                                  "\"generation\": {\"max_new_tokens\": 1, %s}}]}'",
                                  SAMPLINGS[i][1]));
}

Test(command, decodes_ids_in_json) {
    json_t *runs = at(parse(succeed("layertap trace 12 345 --decode --json "
                                    "-c 'input_ids -> reshape(x, [1, -1])'")),
                      "runs");
    cr_expect(json_equal(at(runs, "0.values.0.tokens"), parse("[[\"1\", \"2\"]]")));
    cr_expect(json_equal(at(runs, "1.values.0.tokens"), parse("[[\"3\", \"4\", \"5\"]]")));
}

Test(command, no_output_replaces_an_input_or_a_checkpoint) {
    succeed("cp -rL $MODEL model; ln -s v.npy link.npy; layertap trace a -o own.safetensors; "
            "echo a | layertap harvest - -c logits -o acts; echo [1] >v.json");
    const char *before = succeed("cksum v.* own.* model/* acts/*");
    static const char *const CASES[][2] = {
        {"trace a --operand v=v.npy -o ./link.npy", "this command reads"},
        {"generate a --operand own.safetensors -c logits -o own.safetensors", "this command reads"},
        {"lens a --operand v=v.json -o v.json", "this command reads"},
        {"trace --request - -o v.npy <<<'{\"runs\": [{\"text\": \"a\"}], \"operands\": {\"v\": "
         "\"v.npy\"}}'",
         "this command reads"},
        {"trace a -o model/model.safetensors", "a safetensors file that"},
        {"trace a -o acts/shard-00000.safetensors", "a safetensors file that"},
        {"lens a -m model -o model/config.json", "a file of a checkpoint"},
        {"lens a -o model/tokenizer.json", "a file of a checkpoint"},
    };
    for (int i = 0; i < LT_COUNT(CASES); i++)
        expect_failure(2, CASES[i][1], CLI_FORMAT("layertap %s", CASES[i][0]));
    cr_expect_str_eq(succeed("cksum v.* own.* model/* acts/*"), before);
    succeed("layertap lens a -o own.safetensors && layertap trace a -c logits -o v.npy");
    succeed("layertap lens a -o v.json && layertap lens a -o model/lens.json && "
            "layertap lens a -o model/lens.json");
}
