"""Lists of NeuronCores, as the runtime reads them."""

VISIBLE_CORES = "NEURON_RT_VISIBLE_CORES"


def listed_cores(listed: str) -> list[int]:
    """Returns the numbers in a list such as `0-3,6`."""
    spans = [span.split("-") for span in listed.split(",") if span.strip()]
    return [number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)]
