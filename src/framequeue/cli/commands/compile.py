"""`framequeue compile`."""

from typing import Annotated

from typer import Option

from framequeue.cli.commands.options import read_settings


def compile_models(
    model: Annotated[list[str], Option(help="A model of the catalog. Repeat it for more.")],
    device: Annotated[str | None, Option(help="As its worker will be given it, such as neuron:0-3.")] = None,
) -> None:
    """Compile models for AWS Neuron ahead of their workers, and print the folders. It needs the SDK, but no chip."""
    import re

    from framequeue.backends.devices import NEURON
    from framequeue.backends.neuron.precompile import compile_ahead
    from framequeue.catalog import find_entry, load_catalog
    from framequeue.cli.render.terminal import note
    from framequeue.schema.errors import SetupError

    settings = read_settings()
    catalog = load_catalog(settings.catalog)
    for entry in [find_entry(catalog, name) for name in model]:
        chosen = device or (entry.device if entry.device.startswith("neuron") else "neuron")
        if not re.fullmatch(NEURON, chosen):
            raise SetupError(f"only Neuron is compiled for ahead, not {chosen!r}; use 'neuron' or 'neuron:0-1'")
        folders = compile_ahead(entry.model_copy(update={"device": chosen}), settings, note)
        print(*folders, sep="\n", flush=True)
