"""For each op, the fields of its struct in native/api.h."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

from dllama.backends.cpu.library import Fields, constant, core, new
from dllama.backends.cpu.resources import LOGITS, Resources
from dllama.graph import ops, sparse_ops, stream_ops
from dllama.graph.formula import Columns, Postfix, postfix, relu, tanh

_KV_FORMATS = {"f32": "f32", "f16": "f16", "q80": "q8_0"}
_RESULT = Columns("a product's result", 0, 0)


def lower(r: Resources, op: ops.Op) -> Fields:
    return LOWERINGS[type(op)](r, op)


def native_op(kind: str, **fields: Any) -> Fields:
    return {"kind": constant(f"op_{kind}"), **fields}


def formula(source: Postfix) -> Fields:
    terms = [(constant(f"term_{term.kind}"), term.operand) for term in source.terms]
    return {"terms": terms, "term_count": len(terms), "constants": source.constants}


def _between(r: Resources, kind: str, op: ops.Op, **fields: Any) -> Fields:
    src, dst = op.reads(r.graph)[0], op.writes(r.graph)[0]
    return native_op(kind, src=r.columns(src), dst=r.columns(dst), **fields)


def _same_names(op: ops.Op, names: str) -> Fields:
    return {name: getattr(op, name) for name in names.split()}


def _slot_part(r: Resources, op: ops.Stateful) -> Fields:
    return r.state(op.state, 4 * op.state_values)


def _product(r: Resources, norm: ops.Norm | None, parts: list[Fields], **fields: Any) -> Fields:
    return {"norm": r.norm(norm), "parts": parts, "part_count": len(parts), **fields}


def _matmul(r: Resources, op: ops.MatMul) -> Fields:
    parts = [r.matrix(name, bias) for name, bias in zip_longest(op.weights, op.biases)]
    return _between(r, "matmul", op, matmul=_product(r, op.norm, parts, accumulate=op.accumulate))


def _head_matmul(r: Resources, op: ops.HeadMatMul) -> Fields:
    heads = r.graph.weights[op.weight].experts
    fields = {"matrix": r.matrix(op.weight), "heads": heads, "passed": op.passed}
    return _between(r, "head_matmul", op, head_matmul=fields)


def _gated_matmul(r: Resources, op: ops.GatedMatMul) -> Fields:
    parts, activation = [r.matrix(op.gate), r.matrix(op.up)], constant(op.activation)
    return _between(r, "matmul", op, matmul=_product(r, op.norm, parts, activation=activation))


def _head(r: Resources, op: ops.Head) -> Fields:
    r.add_buffer(LOGITS, len(r.graph.weights[op.weight].rows))
    product = _product(r, op.norm, [r.matrix(op.weight)])
    if op.cap:
        product["then"] = formula(postfix(tanh(_RESULT * (1 / op.cap)) * op.cap))
    return native_op("matmul", src=r.whole(op.src), dst=r.whole(LOGITS), matmul=product)


def _attention(r: Resources, op: ops.Attend) -> Fields:
    attention = _same_names(op, "heads kv_heads head_dim group group_offset dst_offset scale cap")
    attention |= _same_names(op, "latent stores") | {
        "sinks": r.vector(op.sinks),
        "rope": r.rope(op.rope),
        "q_norm": r.norm(op.q_norm),
        "k_norm": r.norm(op.k_norm),
        "kv_format": constant(_KV_FORMATS[r.graph.kv_type]),
        "window": r.graph.pools[op.state.pool].window,
        "rounds": r.graph.activations == "q80" and r.graph.kv_type != "f32",
    }
    attention["growth"], attention["growth_period"] = op.query_growth or (0, 0)
    if isinstance(op, sparse_ops.SparseAttend):
        attention |= {
            "totals": op.totals,
            "stride": op.stride * bool(op.selection or op.stride > 1),
        }
        if op.selection:
            attention["selection"] = r.whole(op.selection.buffer)
            attention["selection_size"] = op.selection.size
    return attention


def _page_part(r: Resources, op: ops.Stateful, attention: Fields) -> Fields:
    return r.state(op.state, core().dl_page_bytes(new("Attention *", attention)))


def _attend(r: Resources, op: ops.Attend) -> Fields:
    attention = _attention(r, op)
    return _between(r, "attend", op, state=_page_part(r, op, attention), attention=attention)


def _select(r: Resources, op: sparse_ops.Select) -> Fields:
    cache = _attention(r, op.cache) | {"stride": op.size}
    select = {"cache": cache, "weights": r.columns(op.weights) if op.weights else {}}
    return _between(r, "select", op, state=_page_part(r, op, cache), select=select)


def _turn(r: Resources, op: sparse_ops.Turn) -> Fields:
    turn = {"rope": r.rope(op.rope), "head_dim": op.head_dim, "lag": op.rope.lag}
    return _between(r, "turn", op, turn=turn | {"norm": _own_norm(r, op.weight, op.eps)})


def _summarize(r: Resources, op: sparse_ops.Summarize) -> Fields:
    fields = {"bias": r.vector(op.bias), "size": op.size, "halves": 1 + op.overlaps}
    return _between(r, "summarize", op, state=_slot_part(r, op), summarize=fields)


def _read_streams(r: Resources, op: stream_ops.ReadStreams) -> Fields:
    streams = {"gates": r.columns(op.gates), "count": op.streams.width // r.graph.buffers[op.dst]}
    return _between(r, "read_streams", op, streams=streams | _same_names(op, "factor floor"))


def _write_streams(r: Resources, op: stream_ops.WriteStreams) -> Fields:
    streams = {
        "gates": r.columns(op.gates),
        "normed": r.whole(op.normed) if op.normed else {},
        "count": op.streams.width // r.graph.buffers[op.src],
        "rounds": op.rounds,
        "factor": op.slope,
        "norm": _own_norm(r, op.weight, op.eps),
    }
    src, dst = r.whole(op.src), r.columns(op.streams)
    return native_op("write_streams", src=src, dst=dst, streams=streams)


def _own_norm(r: Resources, weight: str | None, eps: float) -> Fields:
    return {"weight": r.vector(weight), "eps": eps}


def _route(r: Resources, op: ops.Route) -> Fields:
    assert r.graph.weights[op.weight].format == "f32"
    route = _same_names(op, "active groups kept_groups normalize exact scale") | {
        "norm": r.norm(op.norm),
        "router": r.weights.routers[r.graph.weights[op.weight]].matrix,
        "bias": r.vector(op.bias),
        "scoring": constant(f"scoring_{op.scoring}"),
        "listed": r.columns(op.listed) if isinstance(op, stream_ops.ListedRoute) else {},
        "selection_bias": r.vector(op.selection_bias),
        "expert_scales": r.vector(op.expert_scales),
    }
    return _between(r, "route", op, route=route)


def _experts(r: Resources, op: ops.Experts) -> Fields:
    up = r.matrix(op.up, op.up_bias, op.up_scale)
    if op.gate:
        parts = [r.matrix(op.gate, op.gate_bias, op.gate_scale), up]
        experts = _product(r, op.norm, parts, activation=constant(op.activation))
    else:
        experts = _product(r, op.norm, [up], then=formula(postfix(relu(_RESULT) * relu(_RESULT))))
    experts |= _same_names(op, "active first held accumulate")
    down = r.matrix(op.down, op.down_bias, op.down_scale)
    experts |= {"down": down, "routes": r.whole(op.routes)}
    return _between(r, "experts", op, experts=experts)


def _add(r: Resources, op: ops.Add) -> Fields:
    return _between(r, "add", op, add={"bias": r.vector(op.bias), "norm": r.norm(op.norm)})


def _map(r: Resources, op: ops.Map) -> Fields:
    fields = {
        "formula": formula(op.postfix),
        "sources": [r.columns(source) for source in op.postfix.sources],
        "repeats": op.postfix.repeats,
        "source_count": len(op.postfix.sources),
        "vectors": [r.vector(name) for name in op.postfix.vectors],
    }
    return native_op("map", dst=r.columns(op.dst), map=fields)


def _normalize(r: Resources, op: ops.Normalize) -> Fields:
    norm = {"weight": r.vector(op.weight), "bias": r.vector(op.bias)}
    norm |= _same_names(op, "eps centered")
    return _between(r, "normalize", op, normalize={"norm": norm, "group": op.group})


def _shift(r: Resources, op: ops.Shift) -> Fields:
    return _between(r, "shift", op, state=_slot_part(r, op))


def _convolve(r: Resources, op: ops.Convolve) -> Fields:
    fields = {"weight": r.vector(op.weight), "bias": r.vector(op.bias), "taps": op.taps}
    return _between(r, "convolve", op, state=_slot_part(r, op), convolve=fields)


def _scan(r: Resources, op: ops.Scan) -> Fields:
    if op.rate is not None:
        rated = _same_names(op, "heads group key_size value_size q k v decay rate corrects")
        return _between(r, "rated_scan", op, state=_slot_part(r, op), rated_scan=rated)
    scan = _same_names(op, "heads key_size value_size q k v decay reads_first")
    scan["bonus"] = r.vector(op.bonus)
    if op.a is not None:
        scan |= {"a": op.a, "b": op.b, "has_delta": True}
    return _between(r, "scan", op, state=_slot_part(r, op), scan=scan)


def _scalar_scan(r: Resources, op: ops.ScalarScan) -> Fields:
    vectors = {"decay": r.vector(op.decay), "first": r.vector(op.first)}
    return _between(r, "scalar_scan", op, state=_slot_part(r, op), scalar_scan=vectors)


LOWERINGS: dict[type[ops.Op], Callable[[Resources, Any], Fields]] = {
    ops.MatMul: _matmul,
    ops.HeadMatMul: _head_matmul,
    ops.GatedMatMul: _gated_matmul,
    ops.Head: _head,
    ops.Attend: _attend,
    ops.Route: _route,
    ops.Experts: _experts,
    ops.Add: _add,
    ops.Map: _map,
    ops.Normalize: _normalize,
    ops.Shift: _shift,
    ops.Convolve: _convolve,
    ops.Scan: _scan,
    ops.ScalarScan: _scalar_scan,
    stream_ops.ReadStreams: _read_streams,
    stream_ops.WriteStreams: _write_streams,
    stream_ops.ListedRoute: _route,
    sparse_ops.Turn: _turn,
    sparse_ops.Summarize: _summarize,
    sparse_ops.Select: _select,
    sparse_ops.SparseAttend: _attend,
}
