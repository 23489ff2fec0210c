"""`framequeue compile`."""

from typing import Annotated

from typer import Option

from framequeue.cli.options import read_settings


def compile_models(
    model: Annotated[list[str] | None, Option(help="By default, every model that the catalog puts on Neuron.")] = None,
    device: Annotated[str | None, Option(help="As its worker will be given it, such as neuron:0-3.")] = None,
) -> None:
    """Compile models for AWS Neuron ahead of their workers, and print the folders. It needs the SDK, but no chip."""
    import re

    from framequeue.backends.neuron.ahead import compile_ahead
    from framequeue.catalog import find_entry, load_catalog
    from framequeue.cli.output import note
    from framequeue.jobs.errors import SetupError

    settings = read_settings()
    catalog = load_catalog(settings.catalog)
    if not (names := model or [name for name, entry in catalog.items() if entry.device.startswith("neuron")]):
        raise SetupError("the catalog puts no model on Neuron; name one with --model, or set FRAMEQUEUE_CATALOG")
    for entry in [find_entry(catalog, name) for name in names]:
        chosen = device or (entry.device if entry.device.startswith("neuron") else "neuron")
        if not re.fullmatch(r"neuron(:[0-9]+(-[0-9]+)?)?", chosen):
            raise SetupError(f"only Neuron is compiled for ahead, not {chosen!r}; use 'neuron' or 'neuron:0-1'")
        folders = compile_ahead(entry.model_copy(update={"device": chosen}), settings, note)
        print(*folders, sep="\n", flush=True)
