// Keeps the listeners alive when descriptors run out. gRPC stops listening for good once accept4
// has failed, tells nobody, and has no way to be handed a TLS connection. So this file's accept4
// stands in for the C library's in the whole program: it turns away the connections that there is
// no descriptor for, and reports only that none is waiting.
#ifndef LT_SERVER_DESCRIPTORS_H
#define LT_SERVER_DESCRIPTORS_H

#include <stdint.h>

// Raises the limit as far as it goes, and sets a descriptor aside. Call it before listening.
void lt_descriptors_prepare(void);

// How often a connection could not be accepted, since the start. For any thread.
int64_t lt_connections_turned_away(void);

#endif
