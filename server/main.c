#include "server/descriptors.h"
#include "server/probe.h"
#include "server/server.h"

#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>

static void prepare_process(void) {
    signal(SIGPIPE, SIG_IGN);
    // gRPC's own lines would break up the log, and any stranger's failed handshake makes one.
    setenv("GRPC_VERBOSITY", "NONE", 0);
    lt_descriptors_prepare();
    // Each of malloc's arenas reserves 64 MiB of address space, and by default each thread has one.
    // Under a limit on address space, they would leave no room for a thread's stack, and gRPC would
    // abort.
    struct rlimit address_space;
    if (getrlimit(RLIMIT_AS, &address_space) == 0 && address_space.rlim_cur != RLIM_INFINITY)
        mallopt(M_ARENA_MAX, 1);
}

static lt_exit check_health(const lt_options *options) {
    lt_error err;
    if (lt_probe(options, &err) == LT_OK)
        return LT_EXIT_OK;
    fprintf(stderr, "layertap-server: %s\n", err.message);
    return LT_EXIT_FAULT;
}

static lt_exit test_device(const lt_options *options) {
    lt_error err;
    if (lt_engine_self_test(&options->engine, stdout, &err) == LT_OK)
        return LT_EXIT_OK;
    fprintf(stderr, "layertap-server: %s\n", err.message);
    return LT_EXIT_DEVICE;
}

int main(int count, char **arguments) {
    lt_options options;
    lt_error err;
    if (lt_options_parse(count, arguments, &options, &err) != LT_OK) {
        fprintf(stderr, "layertap-server: %s\n", err.message);
        return LT_EXIT_USAGE;
    }
    if (options.help) {
        lt_options_print_help(stdout);
        return LT_EXIT_OK;
    }
    if (options.version) {
        puts("layertap-server " LT_VERSION);
        return LT_EXIT_OK;
    }
    if (options.self_test)
        return test_device(&options);
    prepare_process();
    grpc_init();
    lt_exit status = options.health_check ? check_health(&options) : lt_server_run(&options);
    grpc_shutdown();
    return status;
}
