#include "server/descriptors.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static pthread_mutex_t spare_lock = PTHREAD_MUTEX_INITIALIZER;
static int spare = -1;
static atomic_llong turned_away;

void lt_descriptors_prepare(void) {
    struct rlimit files; // each connection takes one
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
    spare = eventfd(0, EFD_CLOEXEC);
}

int64_t lt_connections_turned_away(void) {
    return turned_away;
}

// Closes the first waiting connection, so that its client tries again or elsewhere. False if there
// is none, or if another thread took the spare's place, and then it waits for the next to arrive.
static bool turn_one_away(int listener) {
    pthread_mutex_lock(&spare_lock);
    if (spare >= 0)
        close(spare);
    const int connection = (int)syscall(SYS_accept4, listener, NULL, NULL, SOCK_CLOEXEC);
    turned_away += connection >= 0 || errno != EAGAIN;
    if (connection >= 0)
        close(connection);
    spare = eventfd(0, EFD_CLOEXEC);
    pthread_mutex_unlock(&spare_lock);
    return connection >= 0;
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved
int accept4(int listener, __SOCKADDR_ARG peer, socklen_t *restrict peer_bytes, int flags) {
    for (;;) {
        const int connection =
            (int)syscall(SYS_accept4, listener, peer.__sockaddr__, peer_bytes, flags);
        const int cause = errno;
        if (connection >= 0 ||
            (cause != EMFILE && cause != ENFILE && cause != ENOBUFS && cause != ENOMEM))
            return connection;
        if (!turn_one_away(listener)) {
            errno = EAGAIN;
            return -1;
        }
    }
}
