// Batches: their progress, and steering them.

import { get, post } from "./api.js";
import { h } from "./dom.js";
import { address, clock, count, duration, rate } from "./format.js";
import { plot } from "./plot.js";
import { action, badge, empty, facts, listing, live, stages } from "./widgets.js";

const batchPath = (id) => `v1/batches/${encodeURIComponent(id)}`;

export const isSearchable = (batch) =>
  batch.task === "embed" && !batch.dry_run && batch.counts.total > batch.counts.failed;

function controls(batch, refresh) {
  const steer = (verb) => post(`${batchPath(batch.id)}/${verb}`).then(refresh);
  const cancel = async () => confirm("Cancel this batch? The rows so far stay.") && steer("cancel");
  // One button changes its meaning, so that it keeps the focus.
  const [label, verb] = { running: ["Pause", "pause"], paused: ["Resume", "resume"] }[batch.status] ?? [
    "Retry",
    "retry",
  ];
  return [
    verb === "retry" && !batch.finished_at ? h("span.soft", "saving its output") : action(label, () => steer(verb)),
    verb !== "retry" && action("Cancel", cancel),
    isSearchable(batch) && h("a.button", { href: `#/search/${batch.id}` }, "Search"),
  ];
}

function progress({ counts, pending, listed }) {
  const all = counts.total + pending;
  const kinds = ["succeeded", "reused", "failed"];
  const parts = kinds.map((kind) => h(`span.${kind}`, { style: `width: ${(100 * counts[kind]) / (all || 1)}%` }));
  const value = {
    role: "progressbar",
    "aria-label": "Inputs done",
    "aria-valuenow": counts.total,
    "aria-valuemax": all,
  };
  return h(
    "div",
    h("p.figure", h("b", count(counts.total)), `of ${count(all)}${listed ? "" : "+"} inputs`),
    h("span.meter.stages", value, parts),
    h(
      "p.legend",
      kinds.map((kind) => h(`span.${kind}`, `${count(counts[kind])} ${kind}`)),
    ),
  );
}

function pace({ history, step_seconds: step }) {
  if (history.length < 2) return null;
  // A running mean, since inputs end a whole model's batch at a time.
  const reach = Math.ceil(history.length / 12);
  const points = history.map((_, at) => {
    const near = history.slice(Math.max(0, at - reach), at + reach + 1);
    return [at / (history.length - 1), (60 * near.reduce((a, b) => a + b)) / (step * near.length)];
  });
  const drawn = plot(
    "Inputs a minute since it began",
    [{ colour: "series0", points }],
    ["start", duration(history.length * step)],
  );
  return h("div", h("small", "Inputs a minute"), drawn);
}

function card(batch, refresh) {
  const running = batch.status === "running";
  const byName = (counts) =>
    Object.entries(counts)
      .map(([name, number]) => `${count(number)} ${name}`)
      .join(", ");
  const summary = facts({
    "Expected finish":
      running && batch.expected_finish && `${clock(batch.expected_finish)}, in ${duration(batch.seconds_left)}`,
    Rate: running && batch.rate ? rate(batch.rate) : null,
    Deadline: batch.finish_by && clock(batch.finish_by),
    Workers: running && `${batch.workers}${batch.workers_needed ? `; the deadline takes ${batch.workers_needed}` : ""}`,
    Started: clock(batch.created_at),
    Ended: batch.finished_at && clock(batch.finished_at),
    Failures: byName(batch.failures),
    "Passed over": byName(batch.passed_over),
  });
  return h(
    "article.card.stack",
    { key: batch.id, "aria-label": `${batch.task} ${address(batch.source)}` },
    h(
      "div.row",
      h("h2", `${batch.task} ${address(batch.source)}`),
      h(
        "span.grow",
        badge(batch.status),
        batch.at_risk && !batch.finished_at && badge("at risk"),
        batch.dry_run && badge("dry run"),
      ),
      h("span.row", controls(batch, refresh)),
    ),
    h("small", `${batch.model}, into ${address(batch.out)}, as ${batch.id}`),
    h(
      "div.halves",
      h("div.stack", progress(batch), summary),
      h("div.stack", pace(batch.effort), h("div", h("small", "Time by stage"), stages(batch.effort.stages))),
    ),
    batch.error && h("p.notice.bad", batch.error.message),
    batch.waiting && h("p.notice.warn", batch.waiting),
  );
}

export function batches({ id, signal }) {
  if (id) {
    const place = h("div");
    const refresh = live(place, signal, async () => card(await get(batchPath(id), { signal }), refresh));
    return place;
  }
  return listing("v1/batches", {}, signal, ({ batches }, refresh) =>
    batches.length
      ? batches.map((batch) => card(batch, refresh))
      : empty("No batches yet. Start one with ", h("code", "framequeue batch FOLDER --task embed --out index"), "."),
  );
}
