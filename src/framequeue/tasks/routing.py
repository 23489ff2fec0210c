"""Which model takes a request, and whether it can."""

from framequeue.catalog import Entry, find_entry
from framequeue.models import Model, Params
from framequeue.schema.errors import JobError, SetupError, validated
from framequeue.schema.request import Input, JobRequest
from framequeue.schema.workers import ModelInfo


def model_class(entry: Entry) -> type[Model]:
    found = entry.import_class()
    if not (isinstance(found, type) and issubclass(found, Model) and getattr(found, "tasks", None)):
        raise SetupError(f"model {entry.name}: {entry.class_path} must be a framequeue Model with `tasks`")
    return found


class Router:
    def __init__(self, catalog: dict[str, Entry]) -> None:
        self._catalog = catalog
        self._tasks = {name: model_class(entry).tasks for name, entry in catalog.items()}
        # For each task, the last model that asks to be its default, or else the first that has it.
        self._defaults = {task: name for name in reversed(catalog) for task in self._tasks[name]}
        for name, entry in catalog.items():
            if unknown := set(entry.default_for) - set(self._tasks[name]):
                raise SetupError(f"model {name} is the default for {sorted(unknown)}, which it cannot do")
            self._defaults.update(dict.fromkeys(entry.default_for, name))

    def entry(self, name: str) -> Entry:
        return find_entry(self._catalog, name)

    def can(self, model: str, task: str) -> bool:
        return task in self._tasks[model]

    def models(self) -> list[ModelInfo]:
        return [
            ModelInfo(
                **entry.model_dump(include={"name", "source", "revision", "precision"}),
                tasks=list(self._tasks[name]),
                default_for=[task for task in self._tasks[name] if self._defaults[task] == name],
            )
            for name, entry in self._catalog.items()
        ]

    def choose(self, task: str, asked_model: str | None) -> tuple[str, type[Params]]:
        if task not in self._defaults:
            raise JobError("unknown_task", f"there is no task {task!r}; there are {', '.join(self._defaults)}")
        model = self.entry(asked_model or self._defaults[task]).name
        if not self.can(model, task):
            raise JobError("unknown_task", f"{model} cannot {task}; it can {', '.join(self._tasks[model])}")
        return model, self._tasks[model][task]

    def route(self, request: JobRequest, *, in_batch: bool = False) -> tuple[str, Params]:
        task = request.task
        model, params_class = self.choose(task, request.model)
        if in_batch and params_class.gives_pictures:
            raise JobError("unknown_task", f"a batch has no place for the pictures of {task}; submit jobs instead")
        params = validated(params_class, request.params, "params", code="invalid_params")
        _check_inputs(request, params)
        return model, params


def _kinds(given: Input) -> list[str]:
    """What an input may turn out to be."""
    if given.urls:
        return ["video"] if given.frames else ["image", "video"]
    return ["image_ids"] if given.text is None else ["text"]


def _check_inputs(request: JobRequest, params: Params) -> None:
    for index, given in enumerate(request.inputs):
        kinds = _kinds(given)
        if not any(kind in params.accepts for kind in kinds):
            message = f"input {index} is {' or '.join(kinds)}; {request.task} takes {' or '.join(params.accepts)}"
            raise JobError("invalid_input", message)
        if given.frames and (params.start or params.end or params.fps or params.is_segmented):
            message = "start, end, fps, segments and segment_seconds need times, which ready-cut frames lack"
            raise JobError("invalid_params", message)
    if len(request.inputs) > 1 and params.is_segmented:
        name = "segments" if params.segments else "segment_seconds"
        raise JobError("invalid_params", f"{name} takes one input; send a job for each video")
    params.check_inputs(request.inputs)
