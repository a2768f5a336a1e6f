// Checks of certificates and keys in PEM. gRPC reports a wrong one only as a server that cannot
// listen or a channel that never connects, so both ends check theirs first. Paths are for messages.
#ifndef LT_WIRE_PEM_H
#define LT_WIRE_PEM_H

#include "base/status.h"

#include <stdbool.h>

lt_code lt_pem_check_certificate(const char *path, const char *text, lt_error *err);

// The key must have no passphrase, and belong to the first certificate of the chain.
lt_code lt_pem_check_key(const char *path, const char *text, const char *chain_path,
                         const char *chain_text, lt_error *err);

// Whether a client may present the first certificate of the chain.
bool lt_pem_is_for_clients(const char *chain_text);

#endif
