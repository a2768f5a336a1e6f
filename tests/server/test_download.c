// How a start from the hub fails, against the mock of tests/engine/hub.
#include "harness.h"

#include "engine/hub/mock_hub.h"
#include "files/file.h"
#include "server/options.h"

#include <stdlib.h>

SERVER_SUITE(download);

static mock_hub hub;
static char *config;

// Gives the weights.
static mock_file *open_hub(void) {
    size_t bytes;
    lt_error failure;
    cr_assert_eq(lt_file_read(MODEL "/config.json", 1 << 20, &config, &bytes, &failure), LT_OK);
    mock_open(&hub);
    mock_add(&hub, "config.json", config, bytes, false);
    setenv("HF_ENDPOINT", hub.url, 1);
    setenv("HF_HUB_CACHE", scratch("cache"), 1);
    setenv("HF_HOME", scratch("home"), 1);
    setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1", 1);
    setenv("no_proxy", "*", 1);
    unsetenv("HF_TOKEN");
    unsetenv("HF_HUB_OFFLINE");
    mock_serve(&hub);
    return mock_add(&hub, "model.safetensors", "right", 5, true);
}

static void close_hub(void) {
    mock_close(&hub);
    free(config);
}

Test(download, a_tokenizer_is_refused_before_the_weights) {
    const mock_file *weights = open_hub();
    mock_add_text(&hub, "tokenizer.json", "{\"model\": {\"type\": \"WordPiece\"}}");
    assert_no_start("lab/tiny", NULL, LT_EXIT_MODEL, "`WordPiece` is not supported");
    assert_no_start("lab/tiny", NULL, LT_EXIT_MODEL, "where no file should be changed");
    cr_assert_eq(weights->downloads, 0);
    close_hub();
}

Test(download, damage_and_a_full_disk_have_the_status_that_is_restarted) {
    mock_file *weights = open_hub();
    weights->data = "wrong";
    assert_no_start("lab/tiny", NULL, LT_EXIT_HUB, "another size or hash");
    weights->bytes = (size_t)1 << 60;
    assert_no_start("lab/tiny", NULL, LT_EXIT_HUB, "more room");
    close_hub();
}
