// The list of jobs.

import { get } from "./api.js";
import { h } from "./dom.js";
import { clock, duration, fileName } from "./format.js";
import { hasPicture, inputName, jobPath, jobView } from "./job.js";
import { resultLine } from "./results.js";
import { badge, empty, later, listing, picture, stages, table } from "./widgets.js";

const STATUSES = ["queued", "running", "succeeded", "failed", "canceled", "expired"];

const inputCell = (job) =>
  later("span.input", job.id, async () => {
    const { inputs, params } = await get(`${jobPath(job.id)}/request`);
    const name = inputs.length ? inputName(job, inputs, 0) : params.prompt;
    const more = inputs.length > 1 && ` and ${inputs.length - 1} more`;
    return hasPicture(inputs[0])
      ? [picture(`${jobPath(job.id)}/thumbnail?size=160`, ""), h("span.clipped", fileName(name), more)]
      : [h("span.picture", { "aria-hidden": "true" }, "Aa"), h("span.clipped", name, more)];
  });

function resultCell(job) {
  if (job.status !== "succeeded")
    return h("span.clipped", { class: job.error ? "bad" : "soft" }, job.error?.message ?? job.waiting);
  return later("span.clipped", job.id, async () => resultLine((await get(jobPath(job.id))).result));
}

const row = (job) =>
  h(
    "tr",
    { key: job.id },
    h("td", inputCell(job)),
    h("td.tight", h("a", { href: `#/jobs/${job.id}` }, job.task), h("small", job.model)),
    h("td", badge(job.status)),
    h("td.wide", resultCell(job)),
    h(
      "td",
      h("span.gauge", stages(job.timings, { legend: false }), job.timings.total > 0 && duration(job.timings.total)),
    ),
    h("td.tight.soft", clock(job.created_at)),
  );

export async function jobs({ id, signal }) {
  if (id) return jobView(id, signal);
  const { models } = await get("v1/models", { signal });
  const task = [...new Set(models.flatMap((model) => model.tasks))];
  return listing("v1/jobs", { status: STATUSES, task, model: models.map((model) => model.name) }, signal, ({ jobs }) =>
    jobs.length
      ? table(["Input", "Task", "Status", "Result", "Time by stage", "Submitted"], jobs.map(row))
      : empty("No jobs here. ", h("a", { href: "#/try" }, "Try a model"), " to make one."),
  );
}
