// As much HTTP as Prometheus needs: GET /metrics, once for each connection. For the loop's thread.
#ifndef LT_SERVER_EXPORTER_H
#define LT_SERVER_EXPORTER_H

#include "server/address.h"
#include "server/rpc.h"

typedef struct {
    lt_server *server;
    char address[sizeof(((lt_address *)0)->host) + 8]; // with the port that it got
    bool postponed; // a connection is waiting for memory, and for lt_exporter_accept
    uv_tcp_t listener;
    TAILQ_HEAD(, lt_scrape) scrapes;
    int count;
} lt_exporter;

lt_code lt_exporter_open(lt_exporter *exporter, lt_server *server, const lt_address *address,
                         lt_error *err);
void lt_exporter_accept(lt_exporter *exporter);
// Closing a zeroed exporter is harmless. The loop must then run once more.
void lt_exporter_close(lt_exporter *exporter);

#endif
