// One job, followed until it ends.

import { events, get, pause, post } from "./api.js";
import { h, update } from "./dom.js";
import { address, clock, duration } from "./format.js";
import { json, resultView } from "./results.js";
import { action, badge, facts, notice, picture, stages } from "./widgets.js";

const SHOWN_INPUTS = 8;

export const jobPath = (id) => `v1/jobs/${encodeURIComponent(id)}`;

/** The client and the Try page say in `metadata.source` which file a job was sent. */
export function inputName(job, inputs, index) {
  const { url, text, frames } = inputs[index];
  const { source } = job.metadata;
  if (url && inputs.length === 1 && typeof source === "string") return address(source);
  return text ?? (url ? address(url) : frames ? `${frames.length} frames` : "a picture's ids");
}

export const hasPicture = (input) => Boolean(input?.url || input?.frames);

function inputView(job, inputs, index) {
  const name = inputName(job, inputs, index);
  if (!hasPicture(inputs[index])) return h("blockquote", name);
  const { kind, width, height, duration: seconds } = job.media[index] ?? {};
  const about = kind && [kind, `${width} × ${height}`, seconds && duration(seconds)].filter(Boolean).join(", ");
  const shown = picture(`${jobPath(job.id)}/thumbnail?input=${index}&size=640`, `Input ${index + 1}`);
  return h("figure", shown, h("figcaption", h("small", name), h("small", about)));
}

function outcome(job, draft) {
  if (job.result) return resultView(job.result);
  if (job.error) return h("p.notice.bad", h("b", job.error.code), " ", job.error.message);
  if (job.finished_at) return h("p.soft", "It was canceled.");
  return draft ? h("p.answer.growing", draft) : h("p.soft", job.waiting ?? "A worker has it.");
}

function view(job, asked, draft) {
  const cancel = !job.finished_at && action("Cancel", () => post(`${jobPath(job.id)}/cancel`));
  const inputs = asked.inputs.slice(0, SHOWN_INPUTS).map((_, index) => inputView(job, asked.inputs, index));
  const question = typeof asked.params.prompt === "string" && h("blockquote", asked.params.prompt);
  return [
    h(
      "section.card.stack",
      h("div.row", h("h2", `${job.task} with ${job.model}`), h("span", { role: "status" }, badge(job.status)), cancel),
      h("div.job", inputs.length > 0 && h("div.gallery", inputs), h("div.stack", question, outcome(job, draft))),
    ),
    h(
      "section.card.stack",
      h("h2", "Time by stage"),
      h("div", stages(job.timings)),
      facts({
        Total: job.timings.total && duration(job.timings.total),
        Submitted: clock(job.created_at),
        Attempts: String(job.attempts),
        Priority: job.priority,
        Id: h("a", { href: `#/jobs/${job.id}` }, job.id),
      }),
      h("details", h("summary", "Parameters and metadata"), json({ params: asked.params, metadata: job.metadata })),
      job.result && h("details", h("summary", "The result as JSON"), json(job.result)),
    ),
  ];
}

async function follow(id, place, signal) {
  const asked = await get(`${jobPath(id)}/request`, { signal });
  let [job, draft] = [null, []];
  const draw = () => update(place, view(job, asked, draft.join("")));
  // The stream does not tell of a new reason for waiting, such as the next step of loading a model.
  const watching = setInterval(async () => {
    const now = job?.status === "queued" && (await get(jobPath(id), { signal }).catch(() => null));
    if (!now?.waiting || job.status !== "queued") return;
    job = now;
    draw();
  }, 2000);
  try {
    while (!job?.finished_at) {
      for await (const [name, data] of events(`${jobPath(id)}/events`, signal)) {
        if (name === "status") job = data;
        if (name === "text") draft = [...draft.slice(0, data.offset), ...data.text];
        if (job) draw();
      }
      if (!job?.finished_at) await pause(1);
    }
  } finally {
    clearInterval(watching);
  }
}

export function jobView(id, signal) {
  const place = h("div.stack", { key: id });
  follow(id, place, signal).catch((error) => signal.aborted || place.prepend(notice(error)));
  return place;
}
