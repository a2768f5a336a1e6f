#include "server/exporter.h"

#include "server/server.h"

#include <stdlib.h>

enum { MAX_SCRAPES = 32, REQUEST_BYTES = 8 << 10 };

typedef struct lt_scrape {
    TAILQ_ENTRY(lt_scrape) link;
    lt_exporter *exporter;
    uv_tcp_t socket;
    uv_write_t write;
    char head[192], *body;
    size_t received;
    char request[REQUEST_BYTES];
} lt_scrape;

static void on_closed(uv_handle_t *socket) {
    lt_scrape *scrape = socket->data;
    free(scrape->body);
    free(scrape);
}

static void close_scrape(lt_scrape *scrape) {
    if (uv_is_closing((uv_handle_t *)&scrape->socket))
        return;
    TAILQ_REMOVE(&scrape->exporter->scrapes, scrape, link);
    scrape->exporter->count--;
    uv_close((uv_handle_t *)&scrape->socket, on_closed);
}

static void on_written(uv_write_t *write, int status) {
    (void)status;
    close_scrape(write->handle->data);
}

static bool asks_for_metrics(const char *request) {
    size_t bytes = strlen("GET /metrics");
    return strncmp(request, "GET /metrics", bytes) == 0 &&
           (request[bytes] == ' ' || request[bytes] == '?');
}

static bool respond(lt_scrape *scrape) {
    bool found = asks_for_metrics(scrape->request);
    size_t bytes = 0;
    FILE *body = open_memstream(&scrape->body, &bytes);
    if (!body)
        return false;
    if (found)
        lt_metrics_write(scrape->exporter->server, body);
    else
        fputs("Only GET /metrics is served here.\n", body);
    if (fclose(body) != 0)
        return false;
    int head = snprintf(scrape->head, sizeof scrape->head,
                        "HTTP/1.1 %s\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                        "Content-Length: %zu\r\nConnection: close\r\n\r\n",
                        found ? "200 OK" : "404 Not Found", bytes);
    uv_buf_t parts[] = {uv_buf_init(scrape->head, (unsigned)head),
                        uv_buf_init(scrape->body, (unsigned)bytes)};
    return uv_write(&scrape->write, (uv_stream_t *)&scrape->socket, parts, 2, on_written) == 0;
}

// With no room left, libuv reports an error to on_read.
static void give_room(uv_handle_t *socket, size_t suggested, uv_buf_t *room) {
    (void)suggested;
    lt_scrape *scrape = socket->data;
    *room = uv_buf_init(scrape->request + scrape->received,
                        (unsigned)(REQUEST_BYTES - 1 - scrape->received));
}

static void on_read(uv_stream_t *socket, ssize_t bytes, const uv_buf_t *room) {
    (void)room;
    lt_scrape *scrape = socket->data;
    if (bytes < 0) {
        close_scrape(scrape);
        return;
    }
    scrape->received += (size_t)bytes;
    if (!strstr(scrape->request, "\r\n\r\n") && !strstr(scrape->request, "\n\n"))
        return;
    uv_read_stop(socket);
    if (!respond(scrape))
        close_scrape(scrape);
}

static void on_connection(uv_stream_t *listener, int status) {
    if (status == 0)
        lt_exporter_accept(listener->data);
}

void lt_exporter_accept(lt_exporter *exporter) {
    lt_scrape *scrape = calloc(1, sizeof *scrape);
    exporter->postponed = !scrape;
    if (!scrape)
        return;
    // The oldest connection is closed, so idle connections can neither pile up nor keep a scrape
    // out.
    if (exporter->count == MAX_SCRAPES)
        close_scrape(TAILQ_FIRST(&exporter->scrapes));
    scrape->exporter = exporter;
    uv_tcp_init(exporter->listener.loop, &scrape->socket);
    scrape->socket.data = scrape;
    TAILQ_INSERT_TAIL(&exporter->scrapes, scrape, link);
    exporter->count++;
    uv_stream_t *socket = (uv_stream_t *)&scrape->socket;
    if (uv_accept((uv_stream_t *)&exporter->listener, socket) ||
        uv_read_start(socket, give_room, on_read))
        close_scrape(scrape);
}

lt_code lt_exporter_open(lt_exporter *exporter, lt_server *server, const lt_address *address,
                         lt_error *err) {
    *exporter = (lt_exporter){.server = server};
    TAILQ_INIT(&exporter->scrapes);
    uv_tcp_init(&server->loop, &exporter->listener);
    exporter->listener.data = exporter;
    struct sockaddr_in6 bound = {0}; // has its port where an IPv4 address does
    int bytes = sizeof bound;
    int failure = uv_tcp_bind(&exporter->listener, (const struct sockaddr *)address->resolved, 0);
    if (!failure)
        failure = uv_listen((uv_stream_t *)&exporter->listener, MAX_SCRAPES, on_connection);
    if (!failure)
        failure = uv_tcp_getsockname(&exporter->listener, (struct sockaddr *)&bound, &bytes);
    if (failure)
        return lt_fail(err, LT_UNAVAILABLE, "cannot listen on %s: %s; choose another port",
                       address->text, uv_strerror(failure));
    snprintf(exporter->address, sizeof exporter->address, "%s:%d", address->host,
             ntohs(bound.sin6_port));
    return LT_OK;
}

void lt_exporter_close(lt_exporter *exporter) {
    if (!exporter->server)
        return;
    while (exporter->count > 0)
        close_scrape(TAILQ_FIRST(&exporter->scrapes));
    uv_close((uv_handle_t *)&exporter->listener, NULL);
}
