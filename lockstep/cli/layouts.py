"""Puts the layouts that `lockstep plan --card` has ranked into words and JSON."""

from lockstep.ranks.cost.layouts import Layout

COLUMNS = {
    "data_parallel_size": "-dp",
    "tensor_parallel_size": "-tp",
    "kv_tokens": "KV tokens",
    "max_seq_len": "context",
    "streams": "streams",
    "predicted_tokens_per_second": "tokens/s in all",
    "predicted_one_stream": "for one alone",
}


def json_fields(layout: Layout) -> dict[str, int]:
    sizes, groups = layout.plan.sizes, layout.full.load.groups
    rates = (round(each.tokens_per_second) for each in (layout.full, layout.one_stream))
    figures = sizes.kv_tokens, sizes.max_seq_len, layout.full.load.streams, *rates
    return dict(zip(COLUMNS, (groups.num_groups, groups.size, *figures), strict=True))


def table(layouts: list[Layout], card: str) -> list[str]:
    if not layouts:
        return ["No number of attention groups fits."]
    rows = [list(COLUMNS.values()), *(list(map(str, json_fields(x).values())) for x in layouts)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    context, ranks = layouts[0].full.load.context, layouts[0].full.load.ranks
    fastest_alone = max(layouts, key=lambda each: each.one_stream.tokens_per_second)
    most_cache = max(layouts, key=lambda each: each.plan.sizes.kv_tokens)
    return [
        f"The layouts that fit {ranks} x {card}. The rates are predictions, for decoding at a "
        f"context of {context}:",
        *("  ".join(map(str.rjust, row, widths)) for row in rows),
        f"For throughput use {_flags(layouts[0])}, for one stream {_flags(fastest_alone)}, and for "
        f"the most cache {_flags(most_cache)}.",
    ]


def _flags(layout: Layout) -> str:
    return "-dp {} -tp {}".format(*layout.full.load.groups)
