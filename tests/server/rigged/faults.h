// The controls of the rigged server, in a file that it and its test both map. The environment
// variable LAYERTAP_TEST_FAULTS names the file.
#ifndef LT_TESTS_SERVER_FAULTS_H
#define LT_TESTS_SERVER_FAULTS_H

#include <stdatomic.h>

typedef struct {
    atomic_int hold_loading;
    atomic_int hold_weights; // loading waits once it has read them, while this is 1
    atomic_int hold_runs;    // preparing a request of just this many runs waits while it is set
    atomic_int held;         // threads that are waiting for any of those
    atomic_int prepared_as;  // the code of the last preparation that failed
    atomic_int lose_backend; // when the next request is prepared
    atomic_int fail_in;      // allocations of ours until one fails; 0 for none
} lt_rig;

#endif
