"""What a model may ask of its device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Array: TypeAlias = NDArray[Any]
Forward: TypeAlias = Callable[[Array], Array]
Build: TypeAlias = "Callable[[], torch.nn.Module]"


class Backend(ABC):
    def __init__(self, report: Callable[[str], None]) -> None:
        self.report = report
        """Shows a step of loading to the user, and tells the worker that a long run has not hung."""
        self.precisions: dict[str, str] = {}

    @abstractmethod
    def compile(self, name: str, build: Build, samples: Array, *, key: str | None = None, leeway: float = 1) -> Forward:
        """The fastest faithful form of the module that `build` returns, as a function of NumPy arrays.

        The module maps one tensor to one tensor, row by row. `samples` are a few typical rows, on which
        faster number types are compared with fp32. `key` must change whenever the module's weights or code
        do; it lets later starts skip `build`. `leeway` multiplies the error allowed, for an output that is not
        itself the answer.
        """
