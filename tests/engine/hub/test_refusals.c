// Wrong names from the user and from the hub, and what each is told.
#include "harness.h"

TestSuite(refusals, .init = set_up, .fini = tear_down);

Test(refusals, a_folder_is_used_as_it_is) {
    write_file("lab/tiny/config.json", "{}", 2);
    expect_found("lab/tiny");
    cr_assert_str_eq(found.folder, "lab/tiny");
    cr_assert_str_empty(found.revision);
    expect_found("~/lab/tiny");
    cr_assert_str_eq(found.folder, path_of("%s/lab/tiny", getenv("HOME")));
    expect_failure("lab/tiny/config.json", LT_INVALID_ARGUMENT, "give the folder");
    cr_assert_eq(hub.requests, 0);
}

Test(refusals, what_cannot_be_an_id_is_not_sent_to_the_hub) {
    static const char *const names[] = {
        "",       "./tiny", "../tiny",   "/no/such",      "~/tiny",          "a/b/c", "tiny/",
        "my own", "a--b",   "lab/tiny@", "lab/tiny@../x", "lab/tiny@a/../b", "a/b?c", "a/b@c\nd"};
    for (int i = 0; i < LT_COUNT(names); i++)
        expect_failure(names[i], LT_NOT_FOUND, "cannot open the folder");
    expect_failure(path_of("%s/lab/tiny", hub.url), LT_INVALID_ARGUMENT, "give the model's id");
    char *endless = calloc(10000, 1);
    expect_failure(memset(endless, 'a', 9999), LT_INVALID_ARGUMENT, "longer than");
    free(endless);
    cr_assert_eq(hub.requests, 0);
}

Test(refusals, missing_things_are_named) {
    expect_failure("lab/tyni", LT_NOT_FOUND, "lab/tyni: it is neither a folder nor a model");
    expect_failure("lab/tiny@v9", LT_NOT_FOUND, "no revision 'v9'");
    expect_failure("lab/tiny@" NEXT_COMMIT, LT_NOT_FOUND, "no revision '2222");
    write_file("models/gpt2/config.json", "{}", 2);
    expect_failure("models/gtp2", LT_NOT_FOUND, "there is no folder models/gtp2");
    config->name = "params.json";
    expect_failure("lab/tiny", LT_NOT_FOUND, "has no config.json");
    cr_assert(!exists(CACHE));
}

Test(refusals, weights_must_be_in_transformers_format) {
    weights->name = "model.gguf";
    expect_failure("lab/tiny", LT_NOT_FOUND, "neither model.safetensors nor pytorch_model.bin");
    hub.commit = NEXT_COMMIT;
    mock_add_text(&hub, "config.json", "{\"transformers_weights\": \"../x.safetensors\"}");
    expect_failure("lab/tiny", LT_INVALID_ARGUMENT, "transformers_weights is '../x.safetensors'");
    cr_assert_eq(weights->downloads, 0);
}

static lt_code refuse_family(const char *folder, lt_error *err) {
    cr_assert(exists(path_of("%s/config.json", folder)));
    return lt_fail(err, LT_UNIMPLEMENTED, "unknown family");
}

Test(refusals, a_model_that_cannot_be_served_costs_no_weights) {
    cr_assert_eq(lt_hub_locate("lab/tiny", refuse_family, NULL, &found, &error), LT_UNIMPLEMENTED);
    cr_assert_str_eq(error.message, "lab/tiny: unknown family");
    cr_assert_eq(weights->downloads, 0);
}

Test(refusals, access_is_explained) {
    hub.answer = "401 No\r\nX-Error-Code: GatedRepo", hub.answers = -1;
    expect_failure("lab/tiny", LT_PERMISSION_DENIED, "and set HF_TOKEN");
    setenv("HF_TOKEN", "hf_old", 1);
    hub.answer = "403 No\r\nX-Error-Code: GatedRepo";
    expect_failure("lab/tiny", LT_PERMISSION_DENIED, "account that your token belongs to");
    hub.answer = "401 No";
    expect_failure("lab/tiny", LT_UNAUTHENTICATED, "refused your token in HF_TOKEN");
    hub.answer = "403 No\r\nX-Error-Message: It is \033[2Jdisabled";
    expect_failure("lab/tiny", LT_PERMISSION_DENIED, "disabled");
    cr_assert(!strchr(error.message, '\033'));
    hub.answer = "403 Blocked by a firewall";
    expect_failure("lab/tiny", LT_UNAVAILABLE, "what your network allows");
}

Test(refusals, an_unreachable_hub_is_unavailable) {
    mock_hub closed;
    mock_open(&closed);
    setenv("HF_ENDPOINT", path_of("http://user:password@%s", closed.url + strlen("http://")), 1);
    expect_failure("lab/tiny", LT_UNAVAILABLE, "cannot reach http://127.0.0.1:");
    cr_assert(!strstr(error.message, "password"));
    setenv("HF_HUB_OFFLINE", "1", 1);
    expect_failure("lab/tiny", LT_UNAVAILABLE, "HF_HUB_OFFLINE");
    mock_close(&closed);
}

Test(refusals, a_shard_name_cannot_leave_the_snapshot) {
    static const char *const shards[] = {"\"../../../x.safetensors\"",
                                         "\"a/b.safetensors\"",
                                         "\"..\"",
                                         "\"config.json\"",
                                         "\"\"",
                                         "7"};
    weights->name = "unused";
    for (int i = 0; i < LT_COUNT(shards); i++) {
        char index[128];
        snprintf(index, sizeof index, "{\"weight_map\": {\"w\": %s}}", shards[i]);
        mock_add_text(&hub, "model.safetensors.index.json", index);
        setenv("HF_HUB_CACHE", path_of("cache%d", i), 1);
        expect_failure("lab/tiny", LT_INVALID_ARGUMENT, "not a file of weights beside it");
    }
}

Test(refusals, a_commit_or_tag_cannot_leave_the_cache) {
    hub.answer = "200 OK\r\nContent-Length: 3\r\nETag: \"abc\"\r\nX-Repo-Commit: ../../../x";
    hub.answers = 1;
    expect_failure("lab/tiny", LT_UNAVAILABLE, "does not answer like");
    strcpy(config->etag, "../../../x");
    expect_failure("lab/tiny", LT_UNAVAILABLE, "does not answer like");
    cr_assert(!exists(".cache"));

    write_file(REPOSITORY "/refs/main", "..", 2);
    write_file(REPOSITORY "/snapshots/../config.json", "", 0);
    write_file(REPOSITORY "/snapshots/../model.safetensors", "", 0);
    setenv("HF_HUB_OFFLINE", "1", 1);
    expect_failure("lab/tiny", LT_UNAVAILABLE, "no whole copy");
}
