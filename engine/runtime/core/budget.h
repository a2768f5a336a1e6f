// The defaults of every limit on the host's memory, from one budget, so that they add up to no more
// than the process may take. Passing that gets it killed, with everybody's requests. On a card an
// allocation merely fails, so the limits on the card's memory may overlap, and are not set here.
#ifndef LT_RUNTIME_BUDGET_H
#define LT_RUNTIME_BUDGET_H

#include <stdint.h>

// What is admitted may take as much again in each of three other forms: messages that are arriving,
// plans that are being made, and results that are unread.
enum { LT_COPIES_OF_ADMITTED = 4 };

typedef struct {
    int64_t admitted; // requests and their plans
    // The rest are the host's only where it is the device.
    int64_t cache, operands, total_held, held, expression, step;
} lt_budget;

// Shares out `bytes` among the parts that are 0 in `given`, after the others have had theirs. None
// gets more than it has in `most`, where that is not 0, and what it leaves goes to the rest. A part
// that is negative in `given` takes nothing, and comes back as 0.
lt_budget lt_budget_divide(int64_t bytes, lt_budget given, lt_budget most);

#endif
