#include "mock_hub.h"

#include "base/status.h"

#include <arpa/inet.h>
#include <criterion/criterion.h>
#include <openssl/x509v3.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    mock_hub *hub;
    int socket;
    SSL *tls;
    char request[8192];
} connection;

static int receive(connection *c, char *data, size_t bytes) {
    return c->tls ? SSL_read(c->tls, data, (int)bytes) : (int)read(c->socket, data, bytes);
}

static bool send_bytes(connection *c, const char *data, size_t bytes) {
    return c->tls ? SSL_write(c->tls, data, (int)bytes) > 0 : write(c->socket, data, bytes) > 0;
}

LT_PRINTF(2, 3) static void send_head(connection *c, const char *format, ...) {
    char head[1024], whole[1100];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(head, sizeof head, format, arguments);
    va_end(arguments);
    snprintf(whole, sizeof whole, "HTTP/1.1 %s\r\nConnection: close\r\n\r\n", head);
    send_bytes(c, whole, strlen(whole));
}

static void wait_for_client_to_leave(connection *c) {
    char byte;
    while (receive(c, &byte, 1) > 0)
        continue;
}

static mock_file *find_file(mock_hub *hub, const char *name) {
    for (int i = 0; i < hub->file_count; i++)
        if (strcmp(hub->files[i].name, name) == 0)
            return &hub->files[i];
    return NULL;
}

static void send_file(connection *c, const mock_hub *owner, mock_file *file) {
    const char *range = owner->ignores_ranges ? NULL : strstr(c->request, "Range: bytes=");
    size_t start = range ? strtoul(range + strlen("Range: bytes="), NULL, 10) : 0;
    size_t bytes = file->bytes - start;
    if (range)
        sscanf(range, "Range: bytes=%63s", c->hub->range);
    if (file->large && owner->needs_range && !range) {
        send_head(c, "400 Too large");
        return;
    }
    if (range && start >= file->bytes) {
        send_head(c, "416 No more");
        return;
    }
    if (owner->hides_sizes && !range)
        send_head(c, "200 OK\r\nX-Repo-Commit: %s\r\nETag: \"%s\"", owner->commit, file->etag);
    else if (range)
        send_head(c, "206 Part\r\nContent-Range: bytes %zu-%zu/%zu\r\nContent-Length: %zu", start,
                  file->bytes - 1, file->bytes, bytes);
    else
        send_head(c, "200 OK\r\nX-Repo-Commit: %s\r\nETag: W/\"%s\"\r\nContent-Length: %zu",
                  owner->commit, c->hub->origin ? "the-storage's-own" : file->etag, bytes);
    if (strncmp(c->request, "GET", 3) != 0)
        return;
    size_t most = owner->cut_after + owner->freeze_after;
    bool stops_short = file->large && most && most < bytes;
    file->downloads++;
    file->sent += stops_short ? most : bytes;
    send_bytes(c, file->data + start, stops_short ? most : bytes);
    if (stops_short && owner->freeze_after)
        wait_for_client_to_leave(c);
}

static void answer_for_repository(connection *c, const char *revision, const char *name) {
    mock_hub *hub = c->hub;
    mock_file *file = find_file(hub, name);
    if (strcmp(revision, "main") != 0 && strcmp(revision, "refs%2Fpr%2F1") != 0 &&
        strcmp(revision, hub->commit) != 0)
        send_head(c, "404 No\r\nX-Error-Code: RevisionNotFound");
    else if (!file)
        send_head(c, "404 No%s", hub->bare_404 ? "" : "\r\nX-Error-Code: EntryNotFound");
    else if (file->large && hub->storage && hub->hides_sizes)
        send_head(c,
                  "302 Found\r\nX-Repo-Commit: %s\r\nX-Linked-Etag: \"%s\"\r\n"
                  "Content-Length: 0\r\nLocation: %s/stored/%s",
                  hub->commit, file->etag, hub->storage->url, name);
    else if (file->large && hub->storage)
        send_head(c,
                  "302 Found\r\nX-Repo-Commit: %s\r\nX-Linked-Etag: \"%s\"\r\n"
                  "X-Linked-Size: %zu\r\nContent-Length: 0\r\nLocation: %s/stored/%s",
                  hub->commit, file->etag, file->bytes, hub->storage->url, name);
    else
        send_head(c, "307 Moved\r\nContent-Length: 0\r\nLocation: /stored/%s", name);
}

static void list_folder(connection *c, const char *folder) {
    mock_hub *hub = c->hub;
    char list[2048] = "";
    size_t used = 0;
    for (int i = 0; i < hub->file_count; i++)
        if (strncmp(hub->files[i].name, folder, strlen(folder)) == 0)
            used += (size_t)snprintf(list + used, sizeof list - used, "%c{\"path\": \"%s\"}",
                                     used ? ',' : '[', hub->files[i].name);
    if (hub->listing_answer) {
        send_head(c, "%s", hub->listing_answer);
    } else if (used == 0) {
        send_head(c, "404 No%s", hub->bare_404 ? "" : "\r\nX-Error-Code: EntryNotFound");
    } else {
        list[used++] = ']';
        send_head(c, "200 OK\r\nContent-Length: %zu", used);
        send_bytes(c, list, used);
    }
}

static void answer(connection *c) {
    mock_hub *hub = c->hub, *owner = hub->origin ? hub->origin : hub;
    hub->requests++;
    const char *token = strcasestr(c->request, "Authorization: ");
    if (token && sscanf(token, "%*s Bearer %127s", hub->token) == 1)
        hub->requests_with_token++;

    // A request to a proxy has the whole URL, so look for the path inside it.
    const char *resolve = strstr(c->request, "/lab/tiny/resolve/");
    const char *stored = strstr(c->request, "/stored/");
    char revision[128], name[128];
    const char *tree = strstr(c->request, "/api/models/lab/tiny/tree/");
    if (hub->silent || (hub->silences > 0 && hub->silences-- > 0)) {
        wait_for_client_to_leave(c);
    } else if (token && hub->expired_token && strcmp(hub->token, hub->expired_token) == 0) {
        send_head(c, "401 No\r\nX-Error-Message: OAuth token has expired");
    } else if (hub->answer && hub->answers) {
        hub->answers--;
        send_head(c, "%s", hub->answer);
    } else if (resolve &&
               sscanf(resolve, "/lab/tiny/resolve/%127[^/]/%127s", revision, name) == 2) {
        answer_for_repository(c, revision, name);
    } else if (tree && sscanf(tree, "/api/models/lab/tiny/tree/%*[^/]/%127s", name) == 1) {
        list_folder(c, name);
    } else if (stored && sscanf(stored, "/stored/%127s", name) == 1) {
        send_file(c, owner, find_file(owner, name));
    } else {
        send_head(c, "401 No\r\nX-Error-Code: RepoNotFound");
    }
}

static bool read_request(connection *c) {
    for (size_t used = 0; !strstr(c->request, "\r\n\r\n");) {
        int bytes = receive(c, c->request + used, sizeof c->request - 1 - used);
        if (bytes <= 0)
            return false;
        used += (size_t)bytes;
    }
    return true;
}

static void *serve(void *argument) {
    mock_hub *hub = argument;
    for (int socket; (socket = accept(hub->listener, NULL, NULL)) >= 0;) {
        connection c = {.hub = hub, .socket = socket, .tls = hub->tls ? SSL_new(hub->tls) : NULL};
        if ((!c.tls || (SSL_set_fd(c.tls, socket) && SSL_accept(c.tls) > 0)) && read_request(&c))
            answer(&c);
        SSL_free(c.tls);
        close(socket);
    }
    return NULL;
}

void mock_open(mock_hub *hub) {
    signal(SIGPIPE, SIG_IGN);
    *hub = (mock_hub){.commit = COMMIT, .listener = socket(AF_INET, SOCK_STREAM, 0)};
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    cr_assert(bind(hub->listener, (struct sockaddr *)&address, length) == 0);
    cr_assert(getsockname(hub->listener, (struct sockaddr *)&address, &length) == 0);
    snprintf(hub->url, sizeof hub->url, "http://127.0.0.1:%d", ntohs(address.sin_port));
}

void mock_listen(mock_hub *hub) {
    cr_assert(listen(hub->listener, 16) == 0);
}

void mock_serve(mock_hub *hub) {
    mock_listen(hub);
    cr_assert(pthread_create(&hub->thread, NULL, serve, hub) == 0);
    hub->serving = true;
}

void mock_close(mock_hub *hub) {
    shutdown(hub->listener, SHUT_RDWR);
    if (hub->serving)
        pthread_join(hub->thread, NULL);
    close(hub->listener);
    SSL_CTX_free(hub->tls);
}

void mock_use_tls(mock_hub *hub, const char *certificate_path) {
    EVP_PKEY *key = EVP_PKEY_Q_keygen(NULL, NULL, "EC", "P-256");
    X509 *certificate = X509_new();
    X509_NAME *name = X509_get_subject_name(certificate);
    X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, (const unsigned char *)"mock", -1, -1, 0);
    X509_EXTENSION *host = X509V3_EXT_conf_nid(NULL, NULL, NID_subject_alt_name, "IP:127.0.0.1");
    X509_set_version(certificate, X509_VERSION_3);
    X509_add_ext(certificate, host, -1);
    X509_set_issuer_name(certificate, name);
    X509_gmtime_adj(X509_getm_notBefore(certificate), -60);
    X509_gmtime_adj(X509_getm_notAfter(certificate), 3600);
    X509_set_pubkey(certificate, key);
    cr_assert(X509_sign(certificate, key, EVP_sha256()));

    FILE *file = fopen(certificate_path, "w");
    cr_assert(file && PEM_write_X509(file, certificate) && fclose(file) == 0);
    hub->tls = SSL_CTX_new(TLS_server_method());
    cr_assert(SSL_CTX_use_certificate(hub->tls, certificate));
    cr_assert(SSL_CTX_use_PrivateKey(hub->tls, key));
    X509_EXTENSION_free(host);
    X509_free(certificate);
    EVP_PKEY_free(key);
    memmove(hub->url + 5, hub->url + 4, strlen(hub->url) - 3);
    hub->url[4] = 's';
}

static void set_etag(mock_file *file) {
    char prefix[32];
    int prefix_bytes =
        file->large ? 0 : snprintf(prefix, sizeof prefix, "blob %zu", file->bytes) + 1;
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length;
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    cr_assert(EVP_DigestInit(context, file->large ? EVP_sha256() : EVP_sha1()) &&
              EVP_DigestUpdate(context, prefix, (size_t)prefix_bytes) &&
              EVP_DigestUpdate(context, file->data, file->bytes) &&
              EVP_DigestFinal(context, digest, &length));
    EVP_MD_CTX_free(context);
    for (size_t i = 0; i < length; i++)
        sprintf(file->etag + 2 * i, "%02x", digest[i]);
}

mock_file *mock_add(mock_hub *hub, const char *name, const char *data, size_t bytes, bool large) {
    mock_file *file = find_file(hub, name);
    if (!file)
        file = &hub->files[hub->file_count++];
    *file = (mock_file){.name = name, .data = data, .bytes = bytes, .large = large};
    set_etag(file);
    return file;
}

mock_file *mock_add_text(mock_hub *hub, const char *name, const char *text) {
    return mock_add(hub, name, text, strlen(text), false);
}
