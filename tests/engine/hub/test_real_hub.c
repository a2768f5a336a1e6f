// The real hub, with the environment's endpoint, proxies and certificates.
#include "harness.h"

#include "hub/download.h"

// As `git hash-object` gives it for GPT-2's config.json.
#define GPT2_CONFIG_HASH "10c66461e4c109db5a2196bff4bb59be30396ed8"

Test(real_hub, describes_gpt2_and_serves_its_config, .init = enter_empty_home, .fini = leave_home) {
    static const char id[] = "openai-community/gpt2";
    lt_hub_settings settings;
    cr_assert_eq(lt_hub_read_settings(&settings, &error), LT_OK, "%s", error.message);
    if (settings.offline)
        cr_skip_test("the hub cannot be reached: HF_HUB_OFFLINE is set");
    lt_hub_client *client;
    cr_assert_eq(lt_hub_client_open(&settings, id, NULL, &client, &error), LT_OK, "%s",
                 error.message);
    lt_hub_file_info info;
    lt_code code = lt_hub_ask(client, "main", "model.safetensors", 20, &info, &error);
    if (code == LT_UNAVAILABLE) {
        lt_hub_client_close(client);
        cr_skip_test("the hub cannot be reached: %s", error.message);
    }
    cr_assert_eq(code, LT_OK, "%s", error.message);
    cr_assert(info.bytes == 548105171 && lt_hub_is_hex(info.etag, 64));

    lt_hub_cache cache;
    cr_assert(lt_hub_cache_open(&cache, ".", id, &error) == LT_OK &&
                  lt_hub_ask(client, "main", "config.json", 20, &info, &error) == LT_OK &&
                  lt_hub_download(client, &cache, "config.json", &info, NULL, &error) == LT_OK,
              "%s", error.message);
    cr_assert(exists("models--openai-community--gpt2/blobs/" GPT2_CONFIG_HASH));
    lt_hub_client_close(client);
}
