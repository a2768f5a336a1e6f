#include "hub/settings.h"

#include "base/util.h"
#include "hub/files.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

// An empty variable counts as one that is not set.
static const char *variable_or(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

static bool is_on(const char *name) {
    static const char *const words[] = {"1", "on", "yes", "true"};
    for (int i = 0; i < LT_COUNT(words); i++)
        if (strcasecmp(variable_or(name, ""), words[i]) == 0)
            return true;
    return false;
}

static long seconds_or(const char *name, long otherwise) {
    long seconds = strtol(variable_or(name, ""), NULL, 10);
    return seconds > 0 ? lt_min(seconds, 3600) : otherwise;
}

// The path that `given` names or, without it, `name` inside `folder`.
static lt_code path_or(const char *given, const char *folder, const char *name, char *path,
                       lt_error *err) {
    return given ? lt_hub_expand_home(given, path, err)
                 : lt_hub_path(path, err, "%s/%s", folder, name);
}

static lt_code read_token(const char *home, lt_hub_settings *settings, lt_error *err) {
    if (is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
        return LT_OK;
    char *token = settings->token, *path = settings->token_source;
    LT_TRY(path_or(variable_or("HF_TOKEN_PATH", NULL), home, "token", path, err));
    const char *name = variable_or("HF_TOKEN", NULL) ? "HF_TOKEN" : "HUGGING_FACE_HUB_TOKEN";
    const char *given = variable_or(name, NULL);
    if (given)
        LT_TRY(lt_hub_path(path, err, "%s", name));
    if (!given && !lt_hub_read_text(path, token, LT_HUB_TOKEN_BYTES))
        return LT_OK;
    bool valid = !given || lt_hub_trim(given, token, LT_HUB_TOKEN_BYTES);
    for (const unsigned char *at = (const unsigned char *)token; *at; at++)
        valid = valid && *at > ' ' && *at < 0x7f;
    if (!valid)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "%s does not hold a token, which is one word such as hf_...; copy it again",
                       path);
    return LT_OK;
}

lt_code lt_hub_read_settings(lt_hub_settings *settings, lt_error *err) {
    *settings = (lt_hub_settings){
        .ca_bundle = variable_or("SSL_CERT_FILE", variable_or("REQUESTS_CA_BUNDLE",
                                                              variable_or("CURL_CA_BUNDLE", NULL))),
        .ca_folder = variable_or("SSL_CERT_DIR", NULL),
        .http_proxy = getenv("http_proxy") ? NULL : variable_or("HTTP_PROXY", NULL),
        .offline = is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
        .quiet = is_on("HF_HUB_DISABLE_PROGRESS_BARS"),
        .answer_seconds = seconds_or("HF_HUB_ETAG_TIMEOUT", 10),
        .stall_seconds = seconds_or("HF_HUB_DOWNLOAD_TIMEOUT", 30),
    };
    char *endpoint = settings->endpoint;
    if (!lt_hub_trim(variable_or("HF_ENDPOINT", "https://huggingface.co"), endpoint, PATH_MAX))
        return lt_fail(err, LT_INVALID_ARGUMENT, "HF_ENDPOINT is too long to be an address");
    for (size_t length = strlen(endpoint); length > 0 && endpoint[length - 1] == '/'; length--)
        endpoint[length - 1] = '\0';

    char caches[PATH_MAX], home[PATH_MAX];
    LT_TRY(lt_hub_expand_home(variable_or("XDG_CACHE_HOME", "~/.cache"), caches, err));
    LT_TRY(path_or(variable_or("HF_HOME", NULL), caches, "huggingface", home, err));
    const char *cache = variable_or("HF_HUB_CACHE", variable_or("HUGGINGFACE_HUB_CACHE", NULL));
    LT_TRY(path_or(cache, home, "hub", settings->cache, err));
    return read_token(home, settings, err);
}
