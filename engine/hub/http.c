#include "hub/http.h"

#include "base/util.h"
#include "hub/files.h"
#include "hub/origin.h"

#include <curl/curl.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { MOST_REDIRECTS = 10, MOST_RETRIES = 5, CONNECT_SECONDS = 10, LONGEST_URL = 16 << 10 };
// The hub counts requests over five minutes.
enum { LONGEST_PAUSE_SECONDS = 600 };
// The CDN refuses a request for 50 GB or more.
static const int64_t LONGEST_RANGE = (int64_t)8 << 30;

typedef enum {
    TOKEN_NONE,
    TOKEN_SENT,
    TOKEN_REFUSED,  // the hub answered 401 to it, so it is sent no more
    TOKEN_WITHHELD, // it would leave this machine in the clear
} token_state;

struct lt_hub_client {
    const lt_hub_settings *settings;
    const char *id;
    FILE *notes;
    CURL *curl;
    token_state token;
    struct curl_slist *credentials;
    char origin[LT_HUB_ORIGIN_BYTES]; // the endpoint's
    char detail[CURL_ERROR_SIZE];
    bool has_answered;   // so there is a route to it
    bool may_pass;       // the last failure is worth another try
    int64_t asked_pause; // seconds that the last answer asked us to wait, or -1
};

typedef struct {
    lt_hub_client *client;
    lt_hub_sink *sink; // NULL to ask for the headers alone
    void *context;
    bool listing;   // of a folder, in place of a file
    int64_t offset; // of the next byte; -1 before the first
    lt_code code;   // the sink's
    lt_error *err;
} transfer;

static const char *header(const lt_hub_client *client, const char *name) {
    struct curl_header *found;
    if (curl_easy_header(client->curl, name, 0, CURLH_HEADER, -1, &found) != CURLHE_OK)
        return "";
    return found->value;
}

static long status_of(const lt_hub_client *client) {
    long status = 0;
    curl_easy_getinfo(client->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static size_t receive(char *data, size_t size, size_t count, void *context) {
    transfer *t = context;
    long status = status_of(t->client);
    if (!t->sink || (status != 200 && status != 206))
        return size * count;
    if (t->offset < 0) {
        const char *range = status == 206 ? strchr(header(t->client, "Content-Range"), ' ') : NULL;
        t->offset = range ? lt_max(strtoll(range, NULL, 10), 0) : 0;
    }
    t->code = t->sink(t->context, t->offset, data, size * count, t->err);
    if (t->code != LT_OK)
        return 0;
    t->offset += (int64_t)(size * count);
    return size * count;
}

static bool set_options(lt_hub_client *client) {
    const lt_hub_settings *settings = client->settings;
    CURL *curl = client->curl;
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, client->detail);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
#if CURL_AT_LEAST_VERSION(7, 87, 0)
    // Otherwise a timeout still waits for a name server that does not answer.
    curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);
#endif
    const char *bundle = settings->ca_bundle;
    CURLoption bundle_option = bundle && lt_hub_is_folder(bundle) ? CURLOPT_CAPATH : CURLOPT_CAINFO;
    return !curl_easy_setopt(curl, CURLOPT_USERAGENT, "layertap/" LT_VERSION) &&
           (!settings->ca_folder || !curl_easy_setopt(curl, CURLOPT_CAPATH, settings->ca_folder)) &&
           (!bundle || !curl_easy_setopt(curl, bundle_option, bundle));
}

static bool set_credentials(lt_hub_client *client) {
    if (!client->settings->token[0])
        return true;
    if (!lt_hub_origin_is_secure(client->origin) && !lt_hub_origin_is_loopback(client->origin)) {
        client->token = TOKEN_WITHHELD;
        return true;
    }
    char line[LT_HUB_TOKEN_BYTES + 32];
    snprintf(line, sizeof line, "Authorization: Bearer %s", client->settings->token);
    client->token = TOKEN_SENT;
    client->credentials = curl_slist_append(NULL, line);
    return client->credentials != NULL;
}

lt_code lt_hub_client_open(const lt_hub_settings *settings, const char *id, FILE *notes,
                           lt_hub_client **client, lt_error *err) {
    lt_hub_client *made = calloc(1, sizeof *made);
    if (!made)
        return lt_fail_memory(err);
    *made =
        (lt_hub_client){.settings = settings, .id = id, .notes = notes, .curl = curl_easy_init()};
    lt_code code = LT_OK;
    if (!lt_hub_origin_of(settings->endpoint, made->origin))
        code = lt_fail(err, LT_INVALID_ARGUMENT,
                       "HF_ENDPOINT is not an address such as https://huggingface.co");
    else if (!made->curl || !set_options(made) || !set_credentials(made))
        code = lt_fail_memory(err);
    if (code != LT_OK) {
        lt_hub_client_close(made);
        return code;
    }
    *client = made;
    return LT_OK;
}

void lt_hub_client_close(lt_hub_client *client) {
    if (!client)
        return;
    curl_easy_cleanup(client->curl);
    curl_slist_free_all(client->credentials);
    free(client);
}

static lt_code explain_transport(lt_hub_client *client, const char *origin, CURLcode result,
                                 lt_error *err) {
    bool untrusted = result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE;
    bool no_route = result == CURLE_COULDNT_RESOLVE_HOST || result == CURLE_COULDNT_CONNECT ||
                    result == CURLE_COULDNT_RESOLVE_PROXY;
    client->may_pass = !untrusted && (!no_route || client->has_answered);
    return lt_fail(err, LT_UNAVAILABLE, "cannot reach %s (%s); %s", origin,
                   client->detail[0] ? client->detail : curl_easy_strerror(result),
                   untrusted ? "set SSL_CERT_FILE to the certificates that you trust"
                             : "check the network, HTTPS_PROXY and HF_ENDPOINT");
}

static bool is_error(const lt_hub_client *client, const char *code) {
    return strcmp(header(client, "X-Error-Code"), code) == 0;
}

bool lt_hub_said_absent(const lt_hub_client *client) {
    return is_error(client, "EntryNotFound");
}

// From `RateLimit: "resolvers";r=0;t=55` when none remain, or else from Retry-After.
static int64_t read_asked_pause(const lt_hub_client *client) {
    long long remaining = -1, seconds = -1;
    for (const char *at = header(client, "RateLimit"); (at = strchr(at, ';')) && seconds < 0;) {
        at += 1 + strspn(at + 1, " \t");
        const char *value = strchr(at, '=');
        if (value && *at == 'r')
            remaining = strtoll(value + 1, NULL, 10);
        else if (value && *at == 't' && remaining == 0)
            seconds = strtoll(value + 1, NULL, 10);
    }
    if (status_of(client) == 429 && seconds >= 0)
        return seconds;
    curl_off_t after = 0;
    curl_easy_getinfo(client->curl, CURLINFO_RETRY_AFTER, &after);
    return after > 0 ? after : -1;
}

// Explains a refusal when the user has a token that we did not send.
static lt_code explain_unsent_token(const lt_hub_client *client, lt_error *err) {
    const char *source = client->settings->token_source;
    if (client->token == TOKEN_WITHHELD)
        return lt_fail(err, LT_UNAUTHENTICATED,
                       "%s has no public model of that name, and your token in %s is never sent "
                       "over plain HTTP; check the spelling, or give HF_ENDPOINT an https address",
                       client->origin, source);
    return lt_fail(
        err, LT_UNAUTHENTICATED,
        "%s refused your token in %s, which may have expired, and has no public model of "
        "that name; run `hf auth login` again, or set HF_TOKEN to a current token",
        client->origin, source);
}

static lt_code explain_status(lt_hub_client *client, const char *origin, const char *revision,
                              const char *file, lt_error *err) {
    long status = status_of(client);
    bool has_token = client->token == TOKEN_SENT;
    if (client->token != TOKEN_NONE && !has_token &&
        (status == 401 || is_error(client, "GatedRepo") || is_error(client, "RepoNotFound")))
        return explain_unsent_token(client, err);
    if (is_error(client, "GatedRepo"))
        return lt_fail(err, LT_PERMISSION_DENIED,
                       "the model is gated; accept its terms at %s/%s %s", client->origin,
                       client->id,
                       has_token ? "with the account that your token belongs to"
                                 : "and set HF_TOKEN to a token of that account");
    if (is_error(client, "RevisionNotFound"))
        return lt_fail(err, LT_NOT_FOUND, "the hub has no revision '%s' of it; see %s/%s", revision,
                       client->origin, client->id);
    if (lt_hub_said_absent(client))
        return lt_fail(err, LT_NOT_FOUND, "it has no %s; give a model in transformers' format",
                       file);
    // The hub answers 401 for a repository that does not exist, to hide the private ones.
    if (status == 401 || status == 404)
        return lt_fail(err, LT_NOT_FOUND,
                       "it is neither a folder nor a model on %s; check the spelling or, for a "
                       "private model, %s",
                       client->origin, has_token ? "your token's rights" : "set HF_TOKEN");
    const char *message = header(client, "X-Error-Message");
    client->may_pass = status == 408 || status == 429 || (status >= 500 && status != 501);
    client->asked_pause = client->may_pass ? read_asked_pause(client) : -1;
    if (client->asked_pause >= 0)
        return lt_fail(err, LT_UNAVAILABLE,
                       "%s answered HTTP %ld for %s, and asks for a pause of %" PRId64 " s%s",
                       origin, status, file, client->asked_pause,
                       status == 429 && !has_token ? "; a token in HF_TOKEN raises the limit" : "");
    // A refusal that gives no reason comes from a firewall or a proxy, not from the hub.
    lt_code code = status == 403 && *message ? LT_PERMISSION_DENIED : LT_UNAVAILABLE;
    return lt_fail(err, code, "%s answered HTTP %ld for %s%s%.200s; %s", origin, status, file,
                   *message ? ": " : "", message,
                   client->may_pass ? "try again later"
                                    : "check the name, HF_TOKEN and what your network allows");
}

// Adds to a URL. With `keep_slashes` the text is several parts of a path.
static lt_code add_to_url(const lt_hub_client *client, const char *text, bool keep_slashes,
                          char *url, lt_error *err) {
    for (size_t length; *text; text += length + (text[length] == '/')) {
        length = keep_slashes ? strcspn(text, "/") : strlen(text);
        char *safe = curl_easy_escape(client->curl, text, (int)length), start[PATH_MAX];
        memcpy(start, url, strlen(url) + 1);
        lt_code code = safe ? lt_hub_path(url, err, "%s/%s", start, safe) : lt_fail_memory(err);
        curl_free(safe);
        LT_TRY(code);
    }
    return LT_OK;
}

static lt_code url_of(const transfer *t, const char *revision, const char *file, char *url) {
    const lt_hub_client *client = t->client;
    const char *endpoint = client->settings->endpoint;
    LT_TRY(t->listing ? lt_hub_path(url, t->err, "%s/api/models/%s/tree", endpoint, client->id)
                      : lt_hub_path(url, t->err, "%s/%s/resolve", endpoint, client->id));
    LT_TRY(add_to_url(client, revision, false, url, t->err));
    return add_to_url(client, file, true, url, t->err);
}

static bool sends_token(const lt_hub_client *client, const char *origin) {
    return client->token == TOKEN_SENT && strcasecmp(origin, client->origin) == 0;
}

// Sends one request, which is to `origin`.
static lt_code perform(transfer *t, const char *url, const char *origin) {
    lt_hub_client *client = t->client;
    bool with_token = sends_token(client, origin);
    // A proxy would read a token that is in the clear, and may be on another machine.
    const char *proxy = lt_hub_origin_is_secure(origin) ? NULL
                        : with_token                    ? ""
                                                        : client->settings->http_proxy;
    curl_easy_setopt(client->curl, CURLOPT_HTTPHEADER, with_token ? client->credentials : NULL);
    curl_easy_setopt(client->curl, CURLOPT_WRITEDATA, t);
    if (curl_easy_setopt(client->curl, CURLOPT_URL, url) ||
        curl_easy_setopt(client->curl, CURLOPT_PROXY, proxy))
        return lt_fail_memory(t->err);
    CURLcode result = curl_easy_perform(client->curl);
    LT_TRY(t->code);
    if (result != CURLE_OK)
        return explain_transport(client, origin, result, t->err);
    client->has_answered = true;
    return LT_OK;
}

// A public model needs no token, but the hub refuses a request that has an expired one.
static lt_code perform_or_drop_token(transfer *t, const char *url, const char *origin) {
    lt_hub_client *client = t->client;
    LT_TRY(perform(t, url, origin));
    if (status_of(client) != 401 || !sends_token(client, origin) || t->listing)
        return LT_OK;
    client->token = TOKEN_REFUSED;
    LT_TRY(perform(t, url, origin));
    if (client->notes && status_of(client) < 400)
        fprintf(client->notes, "Going on without the token in %s, which %s refused\n",
                client->settings->token_source, origin);
    return LT_OK;
}

// Whether a redirect already has the file's description. We take it from there, because the host
// that stores the file knows no commit.
static bool describes_file(const lt_hub_client *client, const char *origin, const char *target) {
    char next[LT_HUB_ORIGIN_BYTES];
    return *header(client, "X-Linked-Size") ||
           (*header(client, "X-Repo-Commit") &&
            (*header(client, "X-Linked-Etag") || *header(client, "ETag")) &&
            lt_hub_origin_of(target, next) && strcasecmp(next, origin) != 0);
}

// Follows redirects to the file or, for a question, to the first answer that describes it.
static lt_code request(transfer *t, const char *revision, const char *file) {
    lt_hub_client *client = t->client;
    client->may_pass = false;
    client->asked_pause = -1;
    char url[LONGEST_URL], origin[LT_HUB_ORIGIN_BYTES];
    LT_TRY(url_of(t, revision, file, url));
    for (int redirects = 0; redirects <= MOST_REDIRECTS; redirects++) {
        if (!lt_hub_origin_of(url, origin) ||
            (lt_hub_origin_is_secure(client->origin) && !lt_hub_origin_is_secure(origin)))
            return lt_fail(t->err, LT_UNAVAILABLE,
                           "%s sent us to an unsafe address for %s; check HF_ENDPOINT",
                           client->origin, file);
        LT_TRY(perform_or_drop_token(t, url, origin));
        long status = status_of(client);
        if (status == 200 || status == 206)
            return LT_OK;
        char *target;
        if (curl_easy_getinfo(client->curl, CURLINFO_REDIRECT_URL, &target) || !target)
            return explain_status(client, origin, revision, file, t->err);
        if (!t->sink && describes_file(client, origin, target))
            return LT_OK;
        snprintf(url, sizeof url, "%s", target);
    }
    return lt_fail(t->err, LT_UNAVAILABLE, "%s redirects %s without end; check HF_ENDPOINT",
                   client->origin, file);
}

// For a file that is kept elsewhere, the hub describes it in headers of its own.
static const char *linked_header(const lt_hub_client *client, const char *linked,
                                 const char *plain) {
    return header(client, *header(client, linked) ? linked : plain);
}

static bool read_info(const lt_hub_client *client, lt_hub_file_info *info) {
    const char *etag = linked_header(client, "X-Linked-Etag", "ETag");
    etag += strncmp(etag, "W/", 2) ? 0 : 2;
    etag += *etag == '"';
    snprintf(info->etag, sizeof info->etag, "%.*s", (int)strcspn(etag, "\""), etag);

    // A redirect's own length is not the file's.
    const char *size = status_of(client) == 200
                           ? linked_header(client, "X-Linked-Size", "Content-Length")
                           : header(client, "X-Linked-Size");
    char *end;
    info->bytes = strtoll(size, &end, 10);
    if (end == size || *end || info->bytes < 0)
        info->bytes = LT_HUB_UNKNOWN_SIZE;
    return lt_hub_is_etag(info->etag) &&
           lt_hub_trim(header(client, "X-Repo-Commit"), info->commit, sizeof info->commit) &&
           lt_hub_is_commit(info->commit);
}

lt_code lt_hub_ask(lt_hub_client *client, const char *revision, const char *file, long seconds,
                   lt_hub_file_info *info, lt_error *err) {
    curl_easy_setopt(client->curl, CURLOPT_NOBODY, 1L);
    curl_easy_setopt(client->curl, CURLOPT_RANGE, NULL);
    curl_easy_setopt(client->curl, CURLOPT_TIMEOUT, seconds);
    curl_easy_setopt(client->curl, CURLOPT_LOW_SPEED_TIME, 0L);
    LT_TRY(request(&(transfer){.client = client, .err = err}, revision, file));
    if (!read_info(client, info))
        return lt_fail(err, LT_UNAVAILABLE,
                       "%s does not answer like a Hugging Face hub; check HF_ENDPOINT, and "
                       "whether your network wants you to sign in",
                       client->origin);
    return LT_OK;
}

// The size of the whole file, once a transfer has ended well.
static int64_t size_received(const transfer *t) {
    const char *total = strchr(header(t->client, "Content-Range"), '/');
    if (status_of(t->client) == 206 && total && total[1] != '*')
        return lt_max(strtoll(total + 1, NULL, 10), 0);
    return lt_max(t->offset, 0);
}

lt_code lt_hub_get(lt_hub_client *client, lt_hub_file_info *info, const char *file, int64_t offset,
                   lt_hub_sink *sink, void *context, lt_error *err) {
    const bool has_size = info->bytes != LT_HUB_UNKNOWN_SIZE;
    char range[48];
    int length = snprintf(range, sizeof range, "%" PRId64 "-", offset);
    if (has_size)
        snprintf(range + length, sizeof range - (size_t)length, "%" PRId64,
                 lt_min(info->bytes, offset + LONGEST_RANGE) - 1);
    curl_easy_setopt(client->curl, CURLOPT_HTTPGET, 1L);
    curl_easy_setopt(client->curl, CURLOPT_TIMEOUT, 0L);
    curl_easy_setopt(client->curl, CURLOPT_LOW_SPEED_TIME, client->settings->stall_seconds);
    if (curl_easy_setopt(client->curl, CURLOPT_RANGE, range))
        return lt_fail_memory(err);
    transfer t = {.client = client, .sink = sink, .context = context, .offset = -1, .err = err};
    lt_code code = request(&t, info->commit, file);
    if (!has_size && code == LT_OK)
        info->bytes = size_received(&t);
    if (has_size || status_of(client) != 416)
        return code;
    info->bytes = offset; // The file has no more.
    return LT_OK;
}

lt_code lt_hub_list(lt_hub_client *client, const char *commit, const char *folder, long seconds,
                    lt_hub_sink *sink, void *context, lt_error *err) {
    curl_easy_setopt(client->curl, CURLOPT_HTTPGET, 1L);
    curl_easy_setopt(client->curl, CURLOPT_RANGE, NULL);
    curl_easy_setopt(client->curl, CURLOPT_TIMEOUT, seconds);
    curl_easy_setopt(client->curl, CURLOPT_LOW_SPEED_TIME, 0L);
    transfer t = {client, sink, context, .listing = true, .offset = -1, .err = err};
    lt_code code = request(&t, commit, folder);
    // A mirror may serve only files, and may refuse a listing with any status.
    return code != LT_OK && !t.code && !client->may_pass && status_of(client) >= 300 ? LT_NOT_FOUND
                                                                                     : code;
}

bool lt_hub_wait_to_retry(const lt_hub_client *client, int failures) {
    static const struct timespec pauses[MOST_RETRIES] = {
        {0, 50000000}, {0, 250000000}, {1, 0}, {2, 0}, {4, 0}};
    if (!client->may_pass || failures > MOST_RETRIES || client->asked_pause > LONGEST_PAUSE_SECONDS)
        return false;
    struct timespec pause = pauses[lt_max(failures, 1) - 1];
    if (client->asked_pause >= 0) {
        pause = (struct timespec){client->asked_pause + 1}; // The hub rounds down.
        if (client->notes)
            fprintf(client->notes, "Waiting %" PRId64 " s, as %s asks\n", client->asked_pause + 1,
                    client->origin);
    }
    TEMP_FAILURE_RETRY(nanosleep(&pause, &pause));
    return true;
}
