// No result holds two models' numbers, and each says which model's it holds.
#include "files/safetensors.h"
#include "harness.h"

#include <stdlib.h>
#include <unistd.h>

static lt_test_server other; // has the same name as the usual server, and rounder weights

static void set_up(void) {
    enter_with_server();
    cr_assert(lt_test_server_start(
        &other, fixture->folder, LT_FLAGS("--dtype", "bfloat16", "--model-name", fixture->folder)));
    setenv("OTHER", other.address, true);
}

static void tear_down(void) {
    cr_expect_eq(lt_test_server_stop(&other), 0);
    leave_scratch();
}

TestSuite(identity, .init = set_up, .fini = tear_down);

#define HARVEST "layertap harvest -c layers.1.layer_output --shard-size 1K "

static const char *fingerprint_in(const char *json) {
    return json_string_value(at(parse(json), "fingerprint"));
}

static const char *fingerprint_of(const char *address) {
    const char *fingerprint = fingerprint_in(succeed("layertap describe --json -s %s", address));
    cr_assert_geq(strlen(fingerprint), 16);
    return fingerprint;
}

Test(identity, a_client_keeps_to_the_model_that_answered_first) {
    layertap_request *request = layertap_request_new();
    layertap_request_add_text(request, "a");
    // Two replicas take turns, so each kind of call is made once to each.
    for (int first = 0; first < 3; first++) {
        for (int second = 0; second < 3; second++) {
            layertap_client *client;
            cr_assert_eq(
                layertap_connect(CLI_FORMAT("%s,%s", server.address, other.address), NULL, &client),
                LAYERTAP_OK);
            for (int turn = 0; turn < 2; turn++) {
                layertap_description *model = NULL;
                layertap_tokens *tokens = NULL;
                layertap_result *result = NULL;
                int kind = turn ? second : first;
                layertap_code code = kind == 0   ? layertap_describe(client, &model)
                                     : kind == 1 ? layertap_tokenize(client, "a", true, &tokens)
                                                 : layertap_trace(client, request, &result);
                cr_expect_eq(code, turn ? LAYERTAP_FAILED_PRECONDITION : LAYERTAP_OK, "%d, %d",
                             first, second);
                if (result)
                    cr_expect_str_eq(result->fingerprint, fingerprint_of(server.address));
                layertap_description_free(model);
                layertap_tokens_free(tokens);
                layertap_result_free(result);
            }
            layertap_close(client);
        }
    }
    layertap_request_free(request);
}

// Neither request can insist on a model, since both leave before any answer has come.
Test(identity, requests_that_left_together_are_held_to_one_model) {
    layertap_client *client;
    cr_assert_eq(
        layertap_connect(CLI_FORMAT("%s,%s", server.address, other.address), NULL, &client),
        LAYERTAP_OK);
    layertap_request *request = layertap_request_new();
    layertap_request_add_text(request, "a");
    layertap_stream *streams[2];
    for (int i = 0; i < 2; i++)
        cr_assert_eq(layertap_stream_open(client, request, false, &streams[i]), LAYERTAP_OK);
    cr_expect_eq(layertap_stream_finish(streams[1], NULL), LAYERTAP_OK);
    cr_expect_null(layertap_stream_next(streams[0]));
    cr_expect_eq(layertap_stream_finish(streams[0], NULL), LAYERTAP_FAILED_PRECONDITION);
    for (int i = 0; i < 2; i++)
        layertap_stream_free(streams[i]);
    layertap_request_free(request);
    layertap_close(client);
}

Test(identity, no_command_mixes_replicas_of_two_models) {
    static const char *const COMMANDS[] = {"layertap patch 123 143 --answer '#9' --batch 2",
                                           "layertap lens 123",
                                           "layertap tokens a b",
                                           "layertap trace a -c logits -o a.npy",
                                           "layertap trace a",
                                           "layertap harvest p.txt -c logits -o out --batch 1"};
    succeed("seq 100 >p.txt");
    for (int i = 0; i < LT_COUNT(COMMANDS); i++)
        expect_failure(2, "fingerprint", CLI_FORMAT("%s -s $LAYERTAP_ADDRESS,$OTHER", COMMANDS[i]));
    cr_expect(access("a.npy", F_OK) != 0 && access("out/harvest.json", F_OK) != 0);
}

Test(identity, a_user_can_insist_on_a_model) {
    succeed("LAYERTAP_MODEL=$MODEL layertap tokens a");
    expect_failure(2, "unset LAYERTAP_MODEL", "LAYERTAP_MODEL=another layertap tokens a");
    write_text("r.json", CLI_FORMAT("{\"runs\": [{\"text\": \"a\"}], \"fingerprint\": \"%s\"}",
                                    fingerprint_of(server.address)));
    succeed("layertap trace --request r.json");
    expect_failure(2, "fingerprint", "layertap trace --request r.json -s $OTHER");
}

Test(identity, every_result_has_the_fingerprint) {
    const char *want = fingerprint_of(server.address);
    cr_assert_str_neq(want, fingerprint_of(other.address));
    cr_expect_str_eq(fingerprint_in(succeed("layertap trace a --json -o t.safetensors")), want);
    cr_expect_str_eq(fingerprint_in(succeed("layertap lens a --json -o p.safetensors")), want);
    succeed("layertap lens a -o p.svg; seq 20 | " HARVEST "- -o out");
    expect_text(read_text("p.svg"), want);
    cr_expect_str_eq(fingerprint_in(read_text("out/harvest.json")), want);
    const char *files[] = {"t.safetensors", "p.safetensors", "out/shard-00001.safetensors"};
    for (int i = 0; i < LT_COUNT(files); i++) {
        lt_tensor_file file;
        cr_assert_eq(lt_safetensors_open(files[i], &file, &(lt_error){0}), LT_OK);
        cr_expect_str_eq(lt_tensor_file_metadata(&file, "fingerprint"), want);
        lt_tensor_file_close(&file);
    }
}

Test(identity, a_harvest_resumes_on_its_model_under_any_name_and_on_no_other) {
    succeed("seq 20 | " HARVEST "- -o out; cp -r out before; seq 30 >p.txt; cp -rL $MODEL moved");
    expect_failure(2, "another model", HARVEST "p.txt -o out -s $OTHER");
    succeed("diff -r before out");
    expect_text(succeed(HARVEST "p.txt -o out -m moved"), "20 prompts had been done");
}
