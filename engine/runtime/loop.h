// The engine's thread: schedule, launch, commit, serve the captures, and again. A card runs a step
// while the host goes on, so there a job's captures wait until the next step has been launched.
#ifndef LT_RUNTIME_LOOP_H
#define LT_RUNTIME_LOOP_H

// The body of the engine's thread. It returns once lt_handoff_ask_to_close has been called.
void *lt_engine_loop(void *engine);

#endif
