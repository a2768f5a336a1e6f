// Decides which requests run, which wait and which are refused, by their number and their memory.
// One caller gets only a share of each limit, and a free place goes to the caller with the fewest.
//
//     LT_TRY(lt_admission_enter(&admission, &ticket, "token:alice", err));
//     lt_admission_await_upload(&admission, &ticket, receive, user);
//     lt_admission_uploaded(&admission, &ticket);
//     lt_admission_charge(&admission, &ticket, message_bytes);
//     LT_TRY(lt_admission_check(&admission, &ticket, err));
//     lt_admission_wait(&admission, &ticket, start, user);
//     lt_admission_leave(&admission, &ticket); // in any case
//
// It does no I/O, and belongs to one thread.
#ifndef LT_SERVER_ADMISSION_H
#define LT_SERVER_ADMISSION_H

#include "base/status.h"

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

typedef struct {
    int64_t requests, active, bytes;
} lt_load;

// It starts zeroed.
typedef struct lt_ticket {
    TAILQ_ENTRY(lt_ticket) link;
    struct lt_share *share; // NULL unless it has entered
    int64_t bytes;
    bool awaiting_upload, uploading, waiting, active;
    void (*start)(void *user);
    void *user;
} lt_ticket;

typedef struct {
    int64_t max_active, max_queued, max_bytes, caller_percent;
    int64_t caller_uploads; // messages that one caller may have arriving at once
} lt_admission_limits;

typedef struct {
    lt_admission_limits limits;
    lt_load load;
    TAILQ_HEAD(, lt_ticket) waiting;
    LIST_HEAD(, lt_share) shares;
} lt_admission;

void lt_admission_init(lt_admission *admission, lt_admission_limits limits);

// Takes a place for a request whose message has yet to arrive.
lt_code lt_admission_enter(lt_admission *admission, lt_ticket *ticket, const char *caller,
                           lt_error *err);

// A message's size is known only once it is all in memory, so a caller sends a few at a time.
// `start` is called when it is this one's turn, which may be before this returns.
void lt_admission_await_upload(lt_admission *admission, lt_ticket *ticket,
                               void (*start)(void *user), void *user);
// Ends the ticket's turn to upload, because its message has come or has taken too long. This may
// start another ticket's turn. It is harmless if the ticket has no turn.
void lt_admission_uploaded(lt_admission *admission, lt_ticket *ticket);

// Says how much memory the request now holds.
void lt_admission_charge(lt_admission *admission, lt_ticket *ticket, int64_t bytes);
// Fails if the server, or the ticket's caller, holds more than it may.
lt_code lt_admission_check(const lt_admission *admission, const lt_ticket *ticket, lt_error *err);
// Whether memory is short and this request is among the causes: its caller holds more than an equal
// part, and it is one of that caller's larger requests.
bool lt_admission_is_to_blame(const lt_admission *admission, const lt_ticket *ticket);
// Whether the request is too large even for an idle server.
bool lt_admission_never_fits(const lt_admission *admission, const lt_ticket *ticket);

// Likewise, for its turn to be served.
void lt_admission_wait(lt_admission *admission, lt_ticket *ticket, void (*start)(void *user),
                       void *user);

// Gives up the ticket's place, which may let other requests start. It is harmless if the ticket
// never entered.
void lt_admission_leave(lt_admission *admission, lt_ticket *ticket);

#endif
