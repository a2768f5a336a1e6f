// Which names stand for a served model. The server and the command must agree on it.
#ifndef LT_WIRE_MODEL_NAME_H
#define LT_WIRE_MODEL_NAME_H

#include <stdbool.h>

// `served` and `commit` are DescribeResponse's model and revision. A hub model also answers to its
// bare id, and to the id with "@" and the start of its commit.
bool lt_model_answers_to(const char *served, const char *commit, const char *name);

#endif
