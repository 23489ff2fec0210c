"""The rows nearest to a vector. It holds one part at a time, however large the output."""

import heapq

import numpy as np
from numpy.typing import ArrayLike, NDArray

from framequeue.outputs.manifest import Manifest
from framequeue.outputs.parts import EMBEDDING, Row, is_vector, read_part
from framequeue.schema.addresses import without_secrets
from framequeue.schema.batch import Match
from framequeue.schema.errors import JobError
from framequeue.storage.driver import Driver


def _directions(vectors: ArrayLike) -> NDArray[np.float64]:
    """Of unit length. Zeros stay zeros, and so are like nothing."""
    array = np.array(vectors, np.float64)
    array /= np.sqrt(np.einsum("ij,ij->i", array, array)).clip(1e-300)[:, None]
    return array


def _best_of(rows: list[Row], query: list[float], limit: int) -> list[Match]:
    scores = (_directions([row[EMBEDDING] for row in rows]) @ _directions([query])[0]).clip(-1, 1)
    found: dict[str, Match] = {}
    for index in np.argsort(-scores, kind="stable"):
        row = rows[index]
        if np.isfinite(scores[index]) and (uri := without_secrets(row["uri"])) not in found:
            found[uri] = Match(uri=uri, score=scores[index], start=row["start"], end=row["end"])
        if len(found) == limit:
            break
    return list(found.values())


def nearest(location: Driver, manifest: Manifest, query: list[float], limit: int) -> list[Match]:
    """Best first, and each input once, by its best row. Skips the broken vectors that 0.4.0 may have stored."""
    if not is_vector(query):
        raise JobError("model_error", "the query's vector is not all finite numbers")
    best: list[Match] = []
    has_rows = False
    for part in manifest.parts:
        if (contents := read_part(location, part.name, ["uri", "start", "end", EMBEDDING])) is None:
            continue
        has_rows = True
        if rows := [row for row in contents.rows if _is_like(row.get(EMBEDDING), query)]:
            ascending = sorted(best + _best_of(rows, query, limit), key=lambda match: match.score)
            best = heapq.nlargest(limit, {x.uri: x for x in ascending}.values(), key=lambda match: match.score)
    if has_rows and not best:
        raise JobError("invalid_input", f"{location.url} has no vectors like the query's, of {len(query)} numbers")
    return best


def _is_like(vector: object, query: list[float]) -> bool:
    """An array's NaNs show in its score, which costs less than looking for them."""
    is_numbers = isinstance(vector, np.ndarray) or is_vector(vector)
    return is_numbers and isinstance(vector, np.ndarray | list) and len(vector) == len(query)
