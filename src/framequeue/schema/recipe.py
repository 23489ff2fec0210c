"""The task, model and parameters that a batch's rows are made with."""

import hashlib

from pydantic import BaseModel, JsonValue

from framequeue.schema.batch import Format
from framequeue.schema.errors import JobError


class Recipe(BaseModel):
    """Rows that differ in any of this do not belong together."""

    task: str
    model: str
    weights: str | None
    revision: str | None
    precision: str
    options: str | None  # A digest of the catalog's, which may hold a plug-in's secrets.
    params: dict[str, JsonValue]  # With the defaults filled in.
    # Those of `Params.earlier_defaults`, as they were when the output was begun. One that is absent was the earlier.
    defaults: dict[str, JsonValue] = {}
    format: Format
    # The model's `class`, and digests of its `code` and `weight files`, unless its revision vouches for them.
    # 0.4.0 noted none. None is what only the workers can see, until one has shown it.
    fingerprint: dict[str, str | None] = {}

    @property
    def voucher(self) -> str:
        """A revision by which a user says that an edited model is still the one that made these rows."""
        return "as-" + hashlib.sha256(repr(sorted(self.fingerprint.items())).encode()).hexdigest()[:12]

    def differences(self, wanted: "Recipe", given_params: dict[str, JsonValue]) -> list[str]:
        """A parameter that this recipe is too old to know counts only if the user has set it."""
        old, new = (x.model_dump(mode="json", exclude={"params", "defaults", "fingerprint"}) for x in (self, wanted))
        if wanted.revision == self.voucher:
            del old["revision"]
        for name, mark in self.fingerprint.items():
            if mark and wanted.fingerprint.get(name):
                old[name], new[name] = mark, wanted.fingerprint[name]
        made_with = wanted.defaults | self.params
        for name in sorted(self.params.keys() | given_params.keys()):
            old[f"params.{name}"], new[f"params.{name}"] = made_with.get(name), wanted.params.get(name)
        return [f"{name} {old[name]!r:.200}, not {new[name]!r:.200}" for name in old if old[name] != new[name]]

    def continued_by(self, later: "Recipe") -> "Recipe":
        """With what a recipe that does not differ from this one adds to it."""
        fingerprint = {name: mark or self.fingerprint.get(name) for name, mark in later.fingerprint.items()}
        return self.model_copy(update={"revision": later.revision, "fingerprint": fingerprint})

    def admit(self, marks: dict[str, str | None]) -> str | None:
        """Notes what a worker shows of the fingerprint. Returns the name of a mark that differs, if any does."""
        for name, mark in marks.items():
            if mark and name in self.fingerprint:
                if self.fingerprint[name] not in (None, mark):
                    return name
                self.fingerprint[name] = mark
        return None

    def refusal(self, url: str, wanted: "Recipe", given_params: dict[str, JsonValue], advice: str) -> JobError | None:
        if not (differences := self.differences(wanted, given_params)):
            return None
        if not self.differences(wanted.model_copy(update={"fingerprint": {}}), given_params):
            advice += f'. If its answers are the same, give {self.model} revision = "{self.voucher}" in the catalog'
        return JobError("output_differs", f"{url} was made with {'; '.join(differences)}{advice}")
