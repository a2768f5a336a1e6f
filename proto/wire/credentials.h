// gRPC's credentials, most of which its later versions declare in a header of their own.
#ifndef LT_WIRE_CREDENTIALS_H
#define LT_WIRE_CREDENTIALS_H

#include <grpc/grpc_security.h>
#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#endif

#endif
