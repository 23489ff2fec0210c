"""What a model may ask of its device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Array: TypeAlias = NDArray[Any]
Forward: TypeAlias = Callable[[Array], Array]
Probe: TypeAlias = Callable[[], Array]
Build: TypeAlias = "Callable[[], torch.nn.Module]"
Step: TypeAlias = "Callable[..., torch.Tensor]"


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

    @abstractmethod
    def adapt(
        self,
        name: str,
        module: "torch.nn.Module",
        probe: Probe,
        *,
        key: str,
        leeway: float = 1,
        first_alone: Probe | None = None,
    ) -> None:
        """Gives a module that is on `device`, and must stay a torch module, its fastest faithful number type.

        `probe` does some typical work with the module. Its results, a row for each sample, are compared and timed.
        `leeway` multiplies the error allowed, for results that are not themselves the answer.
        `first_alone` does that work for the first sample by itself, to check that other rows do not change a result.
        """

    @abstractmethod
    def free_memory(self) -> int:
        """The bytes that are free on the device."""

    def check_health(self) -> None:  # noqa: B027
        """Called after a model's error. Ends the process if the device is at fault, so that the jobs run again."""

    def replay(self, step: Step) -> Step:
        """A quicker form of a function that does the same to the same memory whenever its tensors' shapes recur."""
        return step
