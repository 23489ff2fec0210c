// A form that sends a job to any model of the catalog.

import { get, post } from "./api.js";
import { h, update } from "./dom.js";
import { dropZone } from "./drop.js";
import { jobView } from "./job.js";
import { empty, field, notice, options } from "./widgets.js";

// The fields of the built-in tasks. Any task takes the rest of its parameters as JSON.
const FIELDS = {
  embed: { text: ["Text", "Instead of a file, or beside it"] },
  classify: { labels: ["Labels", "One a line, or on one line with commas"] },
  caption: { prompt: ["Question", "Leave it empty for a description"] },
  score: { prompt: ["Question"], continuations: ["Answers", "One a line, or on one line with commas"] },
  generate: { prompt: ["Prompt", "Write <image> where each picture goes"] },
};
const LISTS = ["labels", "continuations"];

const list = (text) =>
  text
    .split(text.includes("\n") ? "\n" : ",")
    .map((x) => x.trim())
    .filter(Boolean);

function moreParams(text) {
  try {
    const params = JSON.parse(text.trim() || "{}");
    if (params?.constructor === Object) return params;
  } catch {
    // It gets the same advice as JSON of another shape.
  }
  throw new Error('More parameters must be a JSON object, such as {"frames": 4}.');
}

export async function tryModel({ signal }) {
  const { models } = await get("v1/models", { signal });
  const tasks = [...new Set(models.flatMap((x) => x.tasks))];
  const task = h("select", { onchange: chooseTask }, options(tasks));
  const model = h("select");
  const fields = h("div.stack");
  const more = h("textarea", { rows: 2, placeholder: '{"segments": "shots"}', spellcheck: "false" });
  const drop = dropZone("Drop, paste or choose a picture or a video", { multiple: true, signal });
  const outcome = h("div", empty("The result will appear here."));
  let running = new AbortController();

  function chooseTask() {
    const able = models.filter((x) => x.tasks.includes(task.value));
    model.replaceChildren(...options(able.map((x) => x.name)));
    model.value = able.find((x) => x.default_for.includes(task.value)).name;
    const own = Object.entries(FIELDS[task.value] ?? {});
    fields.replaceChildren(
      ...own.map(([name, [label, hint]]) =>
        field(label, h("textarea", { name, rows: 3, required: LISTS.includes(name) }), hint),
      ),
    );
  }

  function request() {
    const body = new FormData();
    const params = moreParams(more.value);
    for (const file of drop.input.files) body.append("file", file);
    for (const { name, value } of fields.querySelectorAll("textarea")) {
      if (!value.trim()) continue;
      if (name === "text") body.append("text", value);
      else params[name] = LISTS.includes(name) ? list(value.trim()) : value;
    }
    body.append("task", task.value);
    body.append("model", model.value);
    body.append("params", JSON.stringify(params));
    body.append("metadata", JSON.stringify({ source: drop.input.files[0]?.name }));
    return body;
  }

  async function onsubmit(event) {
    event.preventDefault();
    running.abort();
    running = new AbortController();
    const ended = AbortSignal.any([signal, running.signal]);
    outcome.replaceChildren(empty("Sending…"));
    try {
      const job = await post("v1/jobs", { body: request(), signal: ended });
      outcome.replaceChildren(jobView(job.id, ended));
    } catch (error) {
      if (!ended.aborted) update(outcome, notice(error));
    }
  }

  task.value = tasks.includes("classify") ? "classify" : tasks[0];
  chooseTask();
  const form = h(
    "form.card.stack",
    { onsubmit },
    drop.element,
    field("Task", task),
    field("Model", model),
    fields,
    h("details", h("summary", "More parameters"), field("As JSON", more)),
    h("div.row", h("button.primary.grow", "Run"), h("button", { type: "button", onclick: drop.clear }, "Clear files")),
  );
  return h("div.beside", form, outcome);
}
