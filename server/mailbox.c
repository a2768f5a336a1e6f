#include "server/mailbox.h"

#include <string.h>

static void unlink_letter(lt_mailbox *mailbox, lt_letter *letter) {
    TAILQ_REMOVE(&mailbox->letters, letter, link);
    letter->posted = false;
    mailbox->count--;
}

// Letters that arrive during a delivery wake the loop again, so its timers and signals get a turn
// first.
static void deliver(uv_async_t *bell) {
    lt_mailbox *mailbox = bell->data;
    pthread_mutex_lock(&mailbox->lock);
    for (size_t left = mailbox->count; left > 0 && mailbox->count > 0; left--) {
        lt_letter *letter = TAILQ_FIRST(&mailbox->letters);
        bool ok = letter->ok;
        unlink_letter(mailbox, letter);
        pthread_mutex_unlock(&mailbox->lock);
        letter->deliver(letter->user, ok);
        pthread_mutex_lock(&mailbox->lock);
    }
    pthread_mutex_unlock(&mailbox->lock);
}

static void *poll_queue(void *user) {
    lt_mailbox *mailbox = user;
    for (;;) {
        grpc_event event =
            grpc_completion_queue_next(mailbox->queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
        if (event.type == GRPC_QUEUE_SHUTDOWN)
            return NULL;
        if (event.type == GRPC_OP_COMPLETE)
            lt_mailbox_post(mailbox, event.tag, event.success);
    }
}

lt_code lt_mailbox_open(lt_mailbox *mailbox, uv_loop_t *loop, lt_error *err) {
    *mailbox = (lt_mailbox){.lock = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&mailbox->letters);
    int failure = uv_async_init(loop, &mailbox->bell, deliver);
    if (failure)
        return lt_fail(err, LT_INTERNAL, "cannot start the loop: %s", uv_strerror(failure));
    mailbox->bell.data = mailbox;
    mailbox->queue = grpc_completion_queue_create_for_next(NULL);
    failure = pthread_create(&mailbox->poller, NULL, poll_queue, mailbox);
    if (failure)
        return lt_fail(err, LT_INTERNAL, "cannot start a thread: %s", strerror(failure));
    return LT_OK;
}

void lt_mailbox_close(lt_mailbox *mailbox) {
    grpc_completion_queue_shutdown(mailbox->queue);
    pthread_join(mailbox->poller, NULL);
    uv_close((uv_handle_t *)&mailbox->bell, NULL);
    grpc_completion_queue_destroy(mailbox->queue);
}

void *lt_mailbox_tag(lt_mailbox *mailbox, lt_letter *letter) {
    // gRPC already orders writing the letter before posting it, but a race detector cannot see
    // that, so we take the lock.
    pthread_mutex_lock(&mailbox->lock);
    pthread_mutex_unlock(&mailbox->lock);
    return letter;
}

void lt_mailbox_post(lt_mailbox *mailbox, lt_letter *letter, bool ok) {
    pthread_mutex_lock(&mailbox->lock);
    if (!letter->posted) {
        letter->posted = true;
        letter->ok = ok;
        TAILQ_INSERT_TAIL(&mailbox->letters, letter, link);
        mailbox->count++;
    }
    pthread_mutex_unlock(&mailbox->lock);
    uv_async_send(&mailbox->bell);
}

void lt_mailbox_withdraw(lt_mailbox *mailbox, lt_letter *letter) {
    pthread_mutex_lock(&mailbox->lock);
    if (letter->posted)
        unlink_letter(mailbox, letter);
    pthread_mutex_unlock(&mailbox->lock);
}
