// Replays a segment's ops.
#include <string.h>

#include "machine.h"

// Moves the wanted rows to the front. They ascend, so none is overwritten before it has moved.
static Status keep_wanted(Machine *machine, const Op *first, const Step *step) {
    for (int i = 0; i < step->wanted_count; i++) {
        int row = step->wanted[i];
        if (row <= (i ? step->wanted[i - 1] : -1) || row >= step->rows) return BAD_INDEX;
        for (const Op *op = first; row != i && op <= first + first->companions; op++)
            memcpy(row_in(step, op->src, i), row_in(step, op->src, row), op->src.width * sizeof(float));
    }
    return OK;
}

static Status send_output(Machine *machine, const Op *op, const Step *step) {
    if (!step->outbox) return OK;
    if (step->outbox->width != op->src.width) return BAD_INDEX;
    dl_pack(machine, step->outbox, row_in(step, op->src, 0));
    return OK;
}

static Runner *const RUNNERS[OP_KIND_COUNT] = {
    [OP_MATMUL] = run_matmuls,
    [OP_HEAD_MATMUL] = run_head_matmul,
    [OP_ATTEND] = run_attention,
    [OP_ROUTE] = run_route,
    [OP_EXPERTS] = run_experts,
    [OP_ADD] = run_by_rows,
    [OP_MAP] = run_by_rows,
    [OP_NORMALIZE] = run_by_rows,
    [OP_SHIFT] = run_by_rows,
    [OP_CONVOLVE] = run_convolve,
    [OP_SCAN] = run_scan,
    [OP_RATED_SCAN] = run_rated_scan,
    [OP_SCALAR_SCAN] = run_scalar_scan,
    [OP_KEEP_WANTED] = keep_wanted,
    [OP_CANDIDATES] = select_candidates,
    [OP_SEND] = send_output,
    [OP_READ_AHEAD] = plan_read_ahead,
    [OP_READ_STREAMS] = run_read_streams,
    [OP_WRITE_STREAMS] = run_write_streams,
    [OP_TURN] = run_turn,
    [OP_SUMMARIZE] = run_summarize,
    [OP_SELECT] = run_select,
};

static Status run_ops(Machine *machine, Op *ops, int count, Step step) {
    for (Op *op = ops; op < ops + count && step.rows; op += 1 + op->companions) {
        const Op *last = op + op->companions; // no earlier one sends
        if (outbox_of(last, &step) && step.outbox->width != last->dst.width) return BAD_INDEX;
        double start = step.timed ? seconds_now() : 0;
        Status status = RUNNERS[op->kind](machine, op, &step);
        if (status != OK) return status;
        if (op->kind == OP_KEEP_WANTED) step.rows = step.wanted_count;
        if (step.timed) op->seconds += seconds_now() - start;
    }
    return OK;
}

Status dl_run(Machine *machine, Op *ops, int count, const Step *step) {
    if (!machine) return CLOSED;
    if (!step->exact) return run_ops(machine, ops, count, *step);
    const Kernels *own = machine->kernels;
    machine->kernels = &machine->exact;
    Status status = run_ops(machine, ops, count, *step);
    machine->kernels = own;
    return status;
}
