#include "server/accounts.h"

#include <arpa/inet.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void lt_accounts_open(lt_accounts *accounts, const lt_address *listening, int port) {
    *accounts = (lt_accounts){socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG),
                              .listening = *listening, .port = port};
    // A socket that is connected to the kernel accepts no answers from other processes.
    const struct sockaddr_nl kernel = {AF_NETLINK};
    if (accounts->kernel >= 0 &&
        connect(accounts->kernel, (const struct sockaddr *)&kernel, sizeof kernel) != 0)
        lt_accounts_close(accounts);
}

void lt_accounts_close(lt_accounts *accounts) {
    if (accounts->kernel >= 0)
        close(accounts->kernel);
    accounts->kernel = -1;
}

// Fills in the client's end, if it is on loopback. gRPC escapes the brackets of an IPv6 address.
static bool read_peer(const char *peer, struct inet_diag_req_v2 *about) {
    char host[INET_ADDRSTRLEN], port[6];
    if (sscanf(peer, "ipv4:%15[0-9.]:%5[0-9]", host, port) == 2 && strncmp(host, "127.", 4) == 0 &&
        inet_pton(AF_INET, host, about->id.idiag_src) == 1) {
        about->sdiag_family = AF_INET;
    } else if (sscanf(peer, "ipv6:%%5B::1%%5D:%5[0-9]", port) == 1 ||
               sscanf(peer, "ipv6:[::1]:%5[0-9]", port) == 1) {
        about->sdiag_family = AF_INET6;
        memcpy(about->id.idiag_src, &in6addr_loopback, sizeof in6addr_loopback);
    } else {
        return false;
    }
    about->id.idiag_sport = htons((uint16_t)strtol(port, NULL, 10));
    return true;
}

// Fills in the server's end of the connection. We use the client's own address for IPv6, which has
// only one loopback address, and for a server that listens on every address.
static bool aim_at(const struct sockaddr_storage *listening, struct inet_diag_req_v2 *about) {
    const struct in_addr *four = &((const struct sockaddr_in *)listening)->sin_addr;
    const struct in6_addr *six = &((const struct sockaddr_in6 *)listening)->sin6_addr;
    const bool is_four = listening->ss_family == AF_INET;
    if (about->sdiag_family == AF_INET6 ||
        (is_four ? four->s_addr == htonl(INADDR_ANY) : IN6_IS_ADDR_UNSPECIFIED(six)))
        memcpy(about->id.idiag_dst, about->id.idiag_src, sizeof about->id.idiag_dst);
    else if (is_four)
        memcpy(about->id.idiag_dst, four, sizeof *four);
    else
        return false;
    return true;
}

// The kernel has answered by the time that send returns.
static bool ask(lt_accounts *accounts, const struct inet_diag_req_v2 *about, uid_t *user) {
    const struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 about;
    } question = {{sizeof question, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, ++accounts->questions},
                  *about};
    struct {
        struct nlmsghdr header;
        struct inet_diag_msg socket;
    } answer;
    if (send(accounts->kernel, &question, sizeof question, MSG_DONTWAIT) != sizeof question)
        return false;
    do {
        if (recv(accounts->kernel, &answer, sizeof answer, MSG_DONTWAIT) != sizeof answer)
            return false;
    } while (answer.header.nlmsg_seq != accounts->questions);
    *user = answer.socket.idiag_uid;
    // A closed socket appears to belong to root, and if nothing matches, the kernel may describe a
    // listener. Neither is an answer.
    return answer.header.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
           answer.socket.idiag_state == TCP_ESTABLISHED && answer.socket.idiag_inode != 0;
}

bool lt_accounts_find(lt_accounts *accounts, const char *peer, uid_t *user) {
    struct inet_diag_req_v2 about = {
        .sdiag_protocol = IPPROTO_TCP,
        .idiag_states = 1U << TCP_ESTABLISHED,
        .id = {.idiag_dport = htons((uint16_t)accounts->port),
               .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}},
    };
    if (accounts->kernel < 0 || !read_peer(peer, &about))
        return false;
    // Two accounts may use the same port, each connected to a different address of the server.
    bool found = false;
    for (int i = 0; i < accounts->listening.count; i++) {
        uid_t owner;
        if (!aim_at(&accounts->listening.resolved[i], &about) || !ask(accounts, &about, &owner))
            continue;
        if (found && owner != *user)
            return false;
        *user = owner;
        found = true;
    }
    return found;
}
