// TLS and mutual TLS.
#ifndef LT_SERVER_TLS_H
#define LT_SERVER_TLS_H

#include "server/options.h"
#include "wire/credentials.h"

// Insecure credentials where the options name no certificate. The caller releases them.
lt_code lt_tls_credentials(const lt_options *options, grpc_server_credentials **credentials,
                           lt_error *err);

// For --health-check, which sends nothing secret and cannot know the certificate's name or issuer:
// they verify nothing, and offer the server's own certificate as the client's.
lt_code lt_tls_probe_credentials(const lt_options *options, grpc_channel_credentials **credentials,
                                 lt_error *err);

#endif
