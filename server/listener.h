// Opens the server's ports, after checking that they and its credentials are sound.
#ifndef LT_SERVER_LISTENER_H
#define LT_SERVER_LISTENER_H

#include "server/server.h"

// Sets the server's `tokens`, `exporter`, `handle` and `address`, and starts gRPC's server. Gives
// the exit status of a failure.
lt_exit lt_listen(lt_server *server, lt_error *err);

// Once the options are settled: lets gRPC buffer the messages of admitted calls.
void lt_listener_make_room(lt_server *server);

#endif
