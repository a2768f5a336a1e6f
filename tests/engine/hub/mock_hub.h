// A hub on loopback that serves one repository, "lab/tiny", and misbehaves on request.
//
// It answers one request at a time on a thread of its own. Change its fields between calls only.
#ifndef LT_TESTS_MOCK_HUB_H
#define LT_TESTS_MOCK_HUB_H

#include <openssl/ssl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#define COMMIT "1111111111111111111111111111111111111111"
#define NEXT_COMMIT "2222222222222222222222222222222222222222"

typedef struct {
    const char *name, *data;
    size_t bytes;
    char etag[80];
    bool large;           // it has a SHA-256, and is redirected to `storage`
    atomic_int downloads; // requests for its bytes
    atomic_size_t sent;   // bytes, over all those requests
} mock_file;

typedef struct mock_hub {
    char url[64];
    const char *commit;
    mock_file files[24];
    int file_count;
    struct mock_hub *storage; // where large files are; NULL for here
    struct mock_hub *origin;  // for a storage host: whose files it serves

    const char *answer;  // a status and headers to give in place of the real answer
    int answers;         // how many times; negative for ever
    size_t cut_after;    // close after this many bytes of a large file
    size_t freeze_after; // go silent after this many, until the client leaves
    bool silent;         // never answer
    int silences;        // leave this many requests unanswered
    bool ignores_ranges;
    bool needs_range;           // for a large file, as the CDN does for a huge one
    bool hides_sizes;           // give no length of a file, as some mirrors do
    const char *listing_answer; // in place of the list of a folder
    const char *expired_token;  // is answered with 401
    bool bare_404;              // as a mirror gives, with no reason

    atomic_int requests, requests_with_token;
    char range[64];  // the last that was asked for
    char token[128]; // the last that came

    int listener;
    SSL_CTX *tls;
    pthread_t thread;
    bool serving;
} mock_hub;

// Takes a port, which refuses connections until mock_listen, and holds them until mock_serve.
void mock_open(mock_hub *hub);
void mock_listen(mock_hub *hub);
void mock_serve(mock_hub *hub);
void mock_close(mock_hub *hub);

// Before serving: speaks TLS, with a new certificate that it writes to `certificate_path`.
void mock_use_tls(mock_hub *hub, const char *certificate_path);

// Borrows `name` and `data`. A file of the same name is replaced.
mock_file *mock_add(mock_hub *hub, const char *name, const char *data, size_t bytes, bool large);
mock_file *mock_add_text(mock_hub *hub, const char *name, const char *text);

#endif
