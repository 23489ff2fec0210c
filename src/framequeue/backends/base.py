"""What a model may ask of its device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Array: TypeAlias = NDArray[Any]
Forward: TypeAlias = Callable[[Array], Array]
Probe: TypeAlias = Callable[[], Array]
Build: TypeAlias = "Callable[[], torch.nn.Module]"
Step: TypeAlias = "Callable[..., torch.Tensor]"


class Workload(NamedTuple):
    """Typical work for a module, on which number types are compared."""

    results: Probe  # A row for each sample.
    first_alone: Probe  # The first of those by itself, to check that other rows do not change a result.
    mix: Callable[[], object]  # What is timed: a lone job, and a full step.


class StepGraph(NamedTuple):
    """A decoder's compiled step. Its inputs and outputs with four axes are keys and values, of `cache_type`."""

    run: "Callable[[list[torch.Tensor]], list[torch.Tensor]]"
    cache_type: "torch.dtype"


class TraceableStep(Protocol):
    notes: str
    """What `trace` has learnt that is needed to use the graph. It is kept with the graph."""

    def trace(self) -> "torch.export.ExportedProgram": ...

    def workload(self, graph: StepGraph | None) -> Workload:
        """With that graph, or else in fp32 torch."""


class Backend(ABC):
    device = "cpu"  # As torch names it.
    second_device = "cpu"  # Where the entry wants a model's other part; `device` if it does not say.
    busy_rows: int  # How many pictures in a pass keep the device busy.
    replays = False  # Whether `replay` gains anything.
    cache: Path

    def __init__(self, report: Callable[[str], None]) -> None:
        self.report = report
        """Shows a step of loading to the user, and tells the worker that a long run has not hung."""
        self.precisions: dict[str, str] = {}

    def _announce(self, name: str, winner: str) -> None:
        self.report(f"loading the {name} ({winner})")
        self.precisions[name] = winner

    @abstractmethod
    def compile(self, name: str, build: Build, samples: Array, *, key: str | None = None) -> Forward:
        """The fastest faithful form of the module that `build` returns, as a function of NumPy arrays.

        The module maps one tensor to one tensor, row by row. `samples` are a few typical rows, on which
        faster number types are compared with fp32. A `key` lets later starts skip `build`. It must change
        whenever the module's weights do, or code outside the file that defines `build`, and should hold no path.
        """

    def expect_step(self, key: str) -> None:  # noqa: B027
        """A hint that `compile_step` will be called with this key. A graph can then load while the caller imports."""

    def compile_step(self, name: str, step: TraceableStep, *, key: str) -> StepGraph | None:
        """A decoder's step as one graph, if one is faithful and faster than torch. Later starts only set its notes."""
        return None

    @abstractmethod
    def adapt(self, name: str, module: "torch.nn.Module", workload: Workload, *, key: str) -> None:
        """Gives a decoder that is on `device`, and must stay a torch module, its fastest faithful number type."""

    @abstractmethod
    def free_memory(self) -> int:
        """The bytes that are free on the device."""

    def check_health(self) -> None:  # noqa: B027
        """Called after a model's error. Ends the process if the device is at fault, so that the jobs run again."""

    def replay(self, step: Step) -> Step:
        """A quicker form of a function that does the same to the same memory whenever its tensors' shapes recur."""
        return step
