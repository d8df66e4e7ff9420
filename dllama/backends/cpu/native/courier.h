// Runs segments and the small all-reduces between them, over ZeroMQ's sockets. cffi reads this file too.
#pragma once

#include "api.h"

enum { HELD_FRAMES = 2 }; // a peer can be one all-reduce ahead, and no more

// A zmq_msg_t.
typedef struct {
    uint64_t opaque[8];
} Frame;

// Of the libzmq that Python has loaded. There, each name starts with zmq_.
typedef struct {
    int (*send)(void *socket, const void *bytes, size_t size, int flags);
    int (*msg_recv)(Frame *, void *socket, int flags);
    int (*msg_init)(Frame *);
    int (*msg_close)(Frame *);
    int (*msg_more)(const Frame *);
    void *(*msg_data)(Frame *);
    size_t (*msg_size)(const Frame *);
} Zmq;

// One direction of a link. A socket that serves several peers has a name for each.
typedef struct {
    void *socket;
    const uint8_t *name;
    size_t name_size;
} Way;

typedef struct {
    Frame held[HELD_FRAMES]; // a ring: the first frames of messages that have come
    int first, count;
    Way outgoing, incoming;
    int place; // of its part in a sum
} Peer;

// The step that some segments run on. If they fill a message, all nodes then add theirs up.
typedef struct {
    const Step *step;
    const uint8_t *message;
    size_t size;
    WireSum *sum;
} Station;

typedef struct {
    Op *ops;
    int count, station;
} Call;

// What a courier shares with a node's other threads.
typedef struct {
    int is_taken; // while the sockets are in use
    int turns;    // rises with each all-reduce
} Guard;

typedef struct {
    Frame sender;    // a name from a shared socket
    bool has_sender; // that sender's message is still in the socket
    Zmq zmq;
    Machine *machine; // may be NULL if no call has ops
    Guard *guard;
    Peer *peers;      // in the order in which they are sent to
    int peer_count;
    size_t header_size;
    double spin_seconds, slice_seconds; // as sockets.py's waiter has them
    bool lost_slice; // another program kept the core for that long
    bool only_sends; // the caller has unread messages, which come first
    int next, sent;  // the call that is not complete, and to how many peers its message has gone
    uint64_t bytes_sent, bytes_received;
    double seconds; // in all-reduces
} Courier;

// From the `next` call on. At anything slow or unusual it stops early: the caller then takes over what is held,
// and completes that call's all-reduce.
EXPORT Status dl_carry(Courier *courier, const Call *calls, int count, const Station *stations);
EXPORT void dl_take_guard(Guard *guard);
EXPORT void dl_drop_guard(Guard *guard);
