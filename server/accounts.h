// Which account of this machine is at the other end of a loopback connection. gRPC gives only the
// peer's address, so the kernel is asked who owns the socket that has it; see sock_diag(7).
// For the loop's thread.
#ifndef LT_SERVER_ACCOUNTS_H
#define LT_SERVER_ACCOUNTS_H

#include "server/address.h"

#include <stdint.h>
#include <sys/types.h>

typedef struct {
    int kernel; // a netlink socket, kept open for when descriptors run out; -1 if there is none
    uint32_t questions;
    lt_address listening;
    int port;
} lt_accounts;

void lt_accounts_open(lt_accounts *accounts, const lt_address *listening, int port);
void lt_accounts_close(lt_accounts *accounts);

// `peer` is as gRPC spells it. False if it is not a loopback peer whose connection is open, or the
// kernel will not say.
bool lt_accounts_find(lt_accounts *accounts, const char *peer, uid_t *user);

#endif
