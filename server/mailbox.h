// How other threads reach the loop. A letter is posted by one of ours, or is a gRPC tag, which a
// thread of the mailbox's own waits for. Either way it is delivered on the loop, so calls need no
// lock.
//
//     call->sent = (lt_letter){on_sent, call};
//     grpc_call_start_batch(handle, ops, count, lt_mailbox_tag(mailbox, &call->sent), NULL);
#ifndef LT_SERVER_MAILBOX_H
#define LT_SERVER_MAILBOX_H

#include "base/status.h"

#include <grpc/grpc.h>
#include <pthread.h>
#include <stdbool.h>
#include <sys/queue.h>
#include <uv.h>

typedef struct lt_letter {
    void (*deliver)(void *user, bool ok);
    void *user;
    TAILQ_ENTRY(lt_letter) link;
    bool posted, ok;
} lt_letter;

typedef struct {
    grpc_completion_queue *queue;
    uv_async_t bell;
    pthread_t poller;
    pthread_mutex_t lock;
    TAILQ_HEAD(, lt_letter) letters;
    size_t count;
} lt_mailbox;

// All but lt_mailbox_post are for the loop's thread.
lt_code lt_mailbox_open(lt_mailbox *mailbox, uv_loop_t *loop, lt_error *err);
// Call this once no tag is outstanding and nobody can post. The loop must then run once more.
void lt_mailbox_close(lt_mailbox *mailbox);

void *lt_mailbox_tag(lt_mailbox *mailbox, lt_letter *letter);
// A letter that is already waiting is delivered once.
void lt_mailbox_post(lt_mailbox *mailbox, lt_letter *letter, bool ok);
// Takes the letter back if it is waiting, so that its memory can go.
void lt_mailbox_withdraw(lt_mailbox *mailbox, lt_letter *letter);

#endif
