"""PySceneDetect's two usual detectors, on each of its readers. It runs in an environment of its own."""

import json
import sys
import time

from scenedetect import AdaptiveDetector, ContentDetector, detect

order, found = json.loads(sys.argv[1]), {}
for detector in (ContentDetector, AdaptiveDetector):
    for backend in ("opencv", "pyav"):
        began = time.perf_counter()
        scenes = detect(order["video"], detector(), backend=backend)
        seconds, cuts = time.perf_counter() - began, [start.frame_num for start, _ in scenes[1:]]
        found[f"PySceneDetect, {detector.__name__}, {backend}"] = {"seconds": seconds, "cuts": cuts}
print(json.dumps(found))
