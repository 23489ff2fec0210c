"""Runs torch modules on a device, and hides precision and compilation from the models."""

import os

# Each of these libraries reports usage by default, and reads its switch when it is first imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1")

# By default torch's threads spin for milliseconds while they wait for each other. When a decoder takes the core of
# one of them, the thousand small operations of a generation step then run twenty times slower.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
