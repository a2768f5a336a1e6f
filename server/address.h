// Addresses to listen on.
#ifndef LT_SERVER_ADDRESS_H
#define LT_SERVER_ADDRESS_H

#include "base/status.h"

#include <stdbool.h>
#include <sys/socket.h>

enum { LT_MOST_RESOLVED = 16 };

typedef struct {
    const char *text;      // as it was given, and borrowed
    const char *unix_path; // within `text`, or NULL
    char host[256];        // as it was given, with any brackets
    bool local;            // only this machine can reach it
    // The host's addresses that can be listened on.
    struct sockaddr_storage resolved[LT_MOST_RESOLVED];
    int count;
} lt_address;

// Resolves HOST:PORT or unix:PATH, and makes sure that it is free, since gRPC does not say why it
// cannot listen, and takes over another server's Unix socket. LT_INVALID_ARGUMENT means that the
// text has neither form.
lt_code lt_address_open(const char *text, lt_address *address, lt_error *err);

#endif
