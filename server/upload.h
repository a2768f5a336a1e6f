// The first half of TraceUpload: a request, and then its operands in chunks. Once they are in, the
// call goes on as a Trace. Its state must start with an lt_upload_state. For the loop's thread.
#ifndef LT_SERVER_UPLOAD_H
#define LT_SERVER_UPLOAD_H

#include "server/operands.h"

typedef struct {
    lt_call_operands operands; // a plain Trace uses these too
    // The first message, while the call's own arena serves one chunk after another.
    lt_arena arena;
    Layertap__V1__TraceRequest *request;
    int64_t request_bytes, chunk_bytes; // that it holds; the chunks' as if all had come
    lt_call_operand *filling;           // by the chunk at hand
    double began;
} lt_upload_state;

// Takes the message that has arrived, and asks for the next.
void lt_upload_take(lt_rpc *call);
// Call this when the client has no more to send. It makes the TraceRequest the call's request, or
// else ends the call and returns false.
bool lt_upload_end(lt_rpc *call);
// On any thread, after the call's job has been freed.
void lt_upload_free(lt_rpc *call);

#endif
