#include "runtime/core/handoff.h"

void lt_handoff_open(lt_engine *engine) {
    pthread_mutex_init(&engine->handoff.lock, NULL);
    pthread_cond_init(&engine->handoff.changed, NULL);
}

void lt_handoff_close(lt_engine *engine) {
    pthread_cond_destroy(&engine->handoff.changed);
    pthread_mutex_destroy(&engine->handoff.lock);
}

void lt_handoff_signal(lt_engine *engine) {
    pthread_mutex_lock(&engine->handoff.lock);
    engine->handoff.signalled = true;
    pthread_cond_signal(&engine->handoff.changed);
    pthread_mutex_unlock(&engine->handoff.lock);
}

void lt_handoff_post_job(lt_job *job) {
    lt_engine *engine = job->engine;
    pthread_mutex_lock(&engine->handoff.lock);
    job->next = engine->handoff.incoming;
    engine->handoff.incoming = job;
    engine->handoff.stats.jobs++;
    pthread_mutex_unlock(&engine->handoff.lock);
    lt_handoff_signal(engine);
}

void lt_handoff_ask_to_close(lt_engine *engine) {
    pthread_mutex_lock(&engine->handoff.lock);
    engine->handoff.closing = true;
    pthread_mutex_unlock(&engine->handoff.lock);
    lt_handoff_signal(engine);
}

lt_engine_stats lt_handoff_read_stats(lt_engine *engine) {
    pthread_mutex_lock(&engine->handoff.lock);
    const lt_engine_stats stats = engine->handoff.stats;
    pthread_mutex_unlock(&engine->handoff.lock);
    return stats;
}

bool lt_handoff_take_jobs(lt_engine *engine, bool idle, lt_job **jobs) {
    pthread_mutex_lock(&engine->handoff.lock);
    while (idle && !engine->handoff.signalled)
        pthread_cond_wait(&engine->handoff.changed, &engine->handoff.lock);
    engine->handoff.signalled = false;
    *jobs = engine->handoff.incoming;
    engine->handoff.incoming = NULL;
    const bool closing = engine->handoff.closing;
    pthread_mutex_unlock(&engine->handoff.lock);
    return !closing;
}

void lt_handoff_publish(lt_engine *engine, lt_engine_stats stats, int jobs_ended) {
    pthread_mutex_lock(&engine->handoff.lock);
    stats.jobs = engine->handoff.stats.jobs - jobs_ended;
    engine->handoff.stats = stats;
    pthread_mutex_unlock(&engine->handoff.lock);
}
