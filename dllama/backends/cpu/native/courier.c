// Weights sweep Python out of the caches, so its calls would cost a reply's all-reduce as much as the messages do.
#include "courier.h"

#include <errno.h>
#include <string.h>

#include "machine.h"

enum { DONT_WAIT = 1, SEND_MORE = 2 };

typedef enum { NOTHING, ARRIVED, UNUSUAL } News;

void dl_take_guard(Guard *guard) {
    while (__atomic_exchange_n(&guard->is_taken, 1, __ATOMIC_SEQ_CST)) yield_core();
}

void dl_drop_guard(Guard *guard) { __atomic_store_n(&guard->is_taken, 0, __ATOMIC_SEQ_CST); }

// The caller sends it again after a failure, so a signal must not leave a name without its message.
static bool send_to(const Zmq *zmq, const Way *way, const Station *station) {
    if (way->name && zmq->send(way->socket, way->name, way->name_size, DONT_WAIT | SEND_MORE) < 0) return false;
    while (zmq->send(way->socket, station->message, station->size, DONT_WAIT) < 0)
        if (!way->name || errno != EINTR) return false;
    return true;
}

static Peer *named_sender(Courier *courier) {
    size_t size = courier->zmq.msg_size(&courier->sender);
    const void *name = courier->zmq.msg_data(&courier->sender);
    for (Peer *peer = courier->peers; peer < courier->peers + courier->peer_count; peer++)
        if (peer->incoming.name_size == size && !memcmp(peer->incoming.name, name, size)) return peer;
    return NULL;
}

// From the socket on which that peer's messages come, whoever sent it.
static News take_in(Courier *courier, Peer *peer, const Station *station) {
    const Zmq *zmq = &courier->zmq;
    if (peer->incoming.name) {
        if (zmq->msg_recv(&courier->sender, peer->incoming.socket, DONT_WAIT) < 0) return NOTHING;
        courier->has_sender = true;
        peer = named_sender(courier);
        if (!peer || peer->count == HELD_FRAMES) return UNUSUAL;
    }
    Frame *frame = &peer->held[(peer->first + peer->count) % HELD_FRAMES];
    if (zmq->msg_recv(frame, peer->incoming.socket, DONT_WAIT) < 0) return courier->has_sender ? UNUSUAL : NOTHING;
    courier->has_sender = false;
    peer->count++;
    bool is_sum = zmq->msg_size(frame) >= courier->header_size &&
                  !memcmp(zmq->msg_data(frame), station->message, courier->header_size);
    return is_sum && !zmq->msg_more(frame) ? ARRIVED : UNUSUAL;
}

static bool await(Courier *courier, Peer *peer, const Station *station) {
    for (double deadline = 0; !peer->count;) {
        News news = take_in(courier, peer, station);
        if (news == UNUSUAL) return false;
        if (news == ARRIVED) continue;
        double now = seconds_now();
        if (!deadline) deadline = now + courier->spin_seconds;
        if (now >= deadline) return false;
        yield_core();
        if ((courier->lost_slice = seconds_now() > now + courier->slice_seconds)) return false;
        if (courier->machine) bide_time(courier->machine);
    }
    return true;
}

// True if all parts of the sum are then in place.
static bool swap(Courier *courier, const Station *station) {
    const Zmq *zmq = &courier->zmq;
    Peer *peers = courier->peers, *end = peers + courier->peer_count;
    WireSum *sum = station->sum;
    for (courier->sent = 0; courier->sent < courier->peer_count; courier->sent++) {
        if (!send_to(zmq, &peers[courier->sent].outgoing, station)) return false;
        courier->bytes_sent += station->size;
    }
    if (courier->only_sends) return false;
    for (int place = 0; place < sum->count; place++) sum->parts[place] = station->message + courier->header_size;
    for (Peer *peer = peers; peer < end; peer++) {
        Frame *frame = &peer->held[peer->first];
        if (!await(courier, peer, station) || zmq->msg_size(frame) != station->size) return false;
        sum->parts[peer->place] = (const uint8_t *)zmq->msg_data(frame) + courier->header_size;
    }
    return true;
}

static bool all_reduce(Courier *courier, const Station *station) {
    dl_take_guard(courier->guard);
    __atomic_fetch_add(&courier->guard->turns, 1, __ATOMIC_RELAXED);
    bool has_parts = swap(courier, station);
    dl_drop_guard(courier->guard);
    if (!has_parts) return false;
    dl_sum(courier->machine, station->sum, 1);
    for (Peer *peer = courier->peers; peer < courier->peers + courier->peer_count; peer++) {
        courier->zmq.msg_close(&peer->held[peer->first]);
        courier->zmq.msg_init(&peer->held[peer->first]);
        peer->first = (peer->first + 1) % HELD_FRAMES;
        peer->count--;
        courier->bytes_received += station->size;
    }
    return true;
}

Status dl_carry(Courier *courier, const Call *calls, int count, const Station *stations) {
    for (; courier->next < count; courier->next++) {
        const Call *call = &calls[courier->next];
        const Station *station = &stations[call->station];
        Status status = call->count ? dl_run(courier->machine, call->ops, call->count, station->step) : OK;
        if (status != OK) return status;
        if (!station->message) continue;
        double start = seconds_now();
        bool is_complete = all_reduce(courier, station);
        courier->seconds += seconds_now() - start;
        if (!is_complete) break;
    }
    return OK;
}
