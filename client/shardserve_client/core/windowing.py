"""The windows of an epoch's order that bucketing and packing rearrange. They may never change."""

MIN_PACKING_SPAN, MAX_PACKING_SPAN = 1 << 14, 1 << 20


def packing_span(row_length: int) -> int:
    return min(max(MIN_PACKING_SPAN, 2 * row_length), MAX_PACKING_SPAN)


def window_around(position: int, origin: int, end: int, span: int) -> tuple[int, int]:
    """Windows of `span` run from `origin` to `end`. A small last one joins the one before."""
    last = max((end - origin + span // 2) // span - 1, 0)
    number = min((position - origin) // span, last)
    start = origin + number * span
    return start, end if number == last else start + span
