#include "server/address.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

static lt_code cannot_listen(const lt_address *address, int cause, lt_error *err) {
    const char *remedy = "choose another address";
    if (cause == EADDRINUSE)
        remedy = address->unix_path ? "stop the server that has it, or choose another path"
                                    : "stop what has it, or choose another port (0 takes any)";
    else if (cause == EADDRNOTAVAIL)
        remedy = "give an address of this machine";
    else if (cause == ENOENT)
        remedy = "make its folder first";
    return lt_fail(err, LT_UNAVAILABLE, "cannot listen on %s: %s; %s", address->text,
                   strerror(cause), remedy);
}

// Returns 0 if the address can be listened on, and otherwise errno.
static int try_socket(const struct sockaddr *at, socklen_t bytes, bool connecting) {
    int fd = socket(at->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return errno;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    int cause = (connecting ? connect(fd, at, bytes) : bind(fd, at, bytes)) == 0 ? 0 : errno;
    close(fd);
    return cause;
}

static lt_code open_unix(lt_address *address, lt_error *err) {
    const char *path = address->unix_path;
    struct sockaddr_un at = {.sun_family = AF_UNIX};
    if (!*path || strlen(path) >= sizeof at.sun_path)
        return lt_fail(err, LT_INVALID_ARGUMENT, "a socket's path takes 1 to %zu bytes, unlike %s",
                       sizeof at.sun_path - 1, address->text);
    memcpy(at.sun_path, path, strlen(path));
    address->local = true;
    struct stat file;
    if (lstat(path, &file) == 0) {
        if (!S_ISSOCK(file.st_mode))
            return cannot_listen(address, EEXIST, err);
        if (try_socket((struct sockaddr *)&at, sizeof at, true) != ECONNREFUSED)
            return cannot_listen(address, EADDRINUSE, err);
        unlink(path); // left by a server that was killed
    }
    int cause = try_socket((struct sockaddr *)&at, sizeof at, false);
    if (cause)
        return cannot_listen(address, cause, err);
    unlink(path);
    return LT_OK;
}

static bool is_loopback(const struct sockaddr *at) {
    if (at->sa_family == AF_INET)
        return ntohl(((const struct sockaddr_in *)at)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    return at->sa_family == AF_INET6 &&
           IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)at)->sin6_addr);
}

// A name may have addresses that this machine lacks, as localhost does without IPv6.
static lt_code try_each(lt_address *address, const struct addrinfo *found, lt_error *err) {
    int cause = EADDRNOTAVAIL;
    address->local = true;
    for (; found; found = found->ai_next) {
        address->local &= is_loopback(found->ai_addr);
        int failure = try_socket(found->ai_addr, found->ai_addrlen, false);
        if (failure == EADDRINUSE)
            return cannot_listen(address, failure, err);
        if (failure)
            cause = failure;
        else if (address->count == LT_MOST_RESOLVED)
            return lt_fail(err, LT_UNAVAILABLE, "%s names more than %d addresses; give one of them",
                           address->text, LT_MOST_RESOLVED);
        else
            memcpy(&address->resolved[address->count++], found->ai_addr, found->ai_addrlen);
    }
    return address->count ? LT_OK : cannot_listen(address, cause, err);
}

static lt_code open_tcp(lt_address *address, lt_error *err) {
    const char *text = address->text, *colon = strrchr(text, ':'), *port = colon ? colon + 1 : "";
    size_t bytes = colon ? (size_t)(colon - text) : 0;
    bool bracketed = bytes > 2 && text[0] == '[' && text[bytes - 1] == ']';
    if (!bytes || bytes >= sizeof address->host || (!bracketed && strcspn(text, ":/") < bytes) ||
        !*port || port[strspn(port, "0123456789")] || strtol(port, NULL, 10) > 65535)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "\"%s\" is not an address; write it as 127.0.0.1:50051, [::1]:50051 or "
                       "unix:PATH",
                       text);
    memcpy(address->host, text, bytes);
    char name[sizeof address->host] = "";
    memcpy(name, text + bracketed, bracketed ? bytes - 2 : bytes);
    struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int failure = getaddrinfo(name, port, &hints, &found);
    if (failure)
        return lt_fail(err, LT_UNAVAILABLE,
                       "cannot listen on %s: %s; give an address of this machine", text,
                       gai_strerror(failure));
    lt_code code = try_each(address, found, err);
    freeaddrinfo(found);
    return code;
}

lt_code lt_address_open(const char *text, lt_address *address, lt_error *err) {
    *address = (lt_address){.text = text};
    if (strncmp(text, "unix:", strlen("unix:")) != 0)
        return open_tcp(address, err);
    address->unix_path = text + strlen("unix:");
    return open_unix(address, err);
}
