"""The rows nearest to a vector. It holds one part at a time, however large the output."""

import heapq

import numpy as np

from framequeue.jobs.batch import Match
from framequeue.jobs.errors import JobError
from framequeue.store.outputs.manifest import Manifest
from framequeue.store.outputs.parts import EMBEDDING, read_part
from framequeue.store.places import Place


def nearest(place: Place, manifest: Manifest, query: list[float], limit: int) -> list[Match]:
    """Best first, and each input once, by its best row."""
    best: dict[str, Match] = {}
    for part in manifest.parts:
        if (contents := read_part(place, part.name, ["uri", "start", "end", EMBEDDING])) is None:
            continue
        try:
            scores = np.array([row[EMBEDDING] for row in contents.rows], np.float32) @ np.array(query, np.float32)
        except (KeyError, ValueError) as error:
            raise JobError("invalid_input", f"{place.url}{part.name} has no vectors like the query's") from error
        found: dict[str, Match] = {}
        for index in np.argsort(-scores, kind="stable"):
            row = contents.rows[index]
            if row["uri"] not in found:
                found[row["uri"]] = Match(uri=row["uri"], score=scores[index], start=row["start"], end=row["end"])
            if len(found) == limit:
                break
        best = {x.uri: x for x in heapq.nlargest(limit, (best | found).values(), key=lambda match: match.score)}
    return list(best.values())
