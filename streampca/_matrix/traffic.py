"""Forecast what one read of a matrix asks of its storage, from a sample of its chunks."""

import numpy as np

from streampca._fetch.ranges import joined, pieces
from streampca._matrix.chunks import ChunkGrid
from streampca._matrix.identity import Identity
from streampca._run.plan import Traffic

_SAMPLE = 32


def traffic_of(grid: ChunkGrid, identity: Identity, n_bytes: float) -> Traffic:
    """`n_bytes` is the size of the values, which must serve where requests are not known."""
    located = [source.location for source in grid.sources if source.location]
    places = located or [each.location for each in identity.inputs.values()]
    distant = [place for place in places if place.is_distant]
    is_fetched = not all(source.is_local for source in grid.sources)
    n_chunks = len(grid.rows) * len(grid.widths)
    unknown = Traffic(n_bytes, n_chunks, False, is_fetched)
    if distant:
        latency = max(place.latency or 0 for place in distant) or None
        unknown = unknown._replace(is_distant=True, latency=latency)
    if not (distant and located):
        return unknown._replace(may_be_kept=bool(located))
    numbers = np.random.default_rng(0).choice(n_chunks, min(n_chunks, _SAMPLE), replace=False)
    sample = [divmod(number, len(grid.widths)) for number in numbers.tolist()]
    requests = [
        piece
        for i, j in sample
        for span, _ in joined(grid.requests(range(i, i + 1), j))
        for piece in pieces(span)
    ]
    if not requests:
        return unknown
    share = sum(grid.share(*index) for index in sample)
    n_bytes = sum(each.size for each in requests) / share
    return unknown._replace(n_bytes=n_bytes, requests=len(requests) / share, may_be_kept=True)
