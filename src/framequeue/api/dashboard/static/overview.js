// Queues, workers and throughput. The plots show what this tab has seen, whichever page was open.

import { get, pause } from "./api.js";
import { h, update } from "./dom.js";
import { count, duration, rate } from "./format.js";
import { plot } from "./plot.js";
import { badge, empty, meter, table } from "./widgets.js";

const SAMPLE_SECONDS = 1;
const [SHORTEST_SECONDS, LONGEST_SECONDS] = [30, 600];
const COLOURS = 6;

const sum = (things, value) => things.reduce((total, thing) => total + value(thing), 0);
const PLOTS = [
  ["Throughput", "jobs a second", (model) => sum(model.workers, (worker) => worker.rate)],
  ["Queue", "jobs waiting", (model) => model.queued],
  ["Workers", "ready", (model) => model.workers.filter((worker) => worker.state === "ready").length],
];

const samples = [];
const sampled = new EventTarget();

export async function watchService(trouble) {
  for (; ; await pause(SAMPLE_SECONDS)) {
    try {
      const { models } = await get("v1/models");
      const now = Date.now() / 1000;
      const values = new Map(models.map((model) => [model.name, PLOTS.map(([, , value]) => value(model))]));
      samples.push({ at: now, values });
      while (samples[0].at < now - LONGEST_SECONDS) samples.shift();
      sampled.models = models;
      sampled.dispatchEvent(new Event("sample"));
      trouble.hidden = true;
    } catch (error) {
      update(trouble, error.message);
      trouble.hidden = false;
    }
  }
}

function plots(models) {
  const now = samples.at(-1).at;
  const seconds = Math.max(SHORTEST_SECONDS, now - samples[0].at);
  const active = models
    .map(({ name }) => name)
    .filter((name) => samples.some(({ values }) => values.get(name)?.some(Boolean)))
    .map((name, index) => ({ name, colour: `series${index % COLOURS}` }));
  const cards = PLOTS.map(([title, unit, value], index) => {
    // Stacked, so that the top is the total and no line hides another.
    const lines = active
      .map(({ colour }, place) => {
        const stacked = (values) => sum(active.slice(0, place + 1), ({ name }) => values.get(name)?.[index] ?? 0);
        return { colour, points: samples.map(({ at, values }) => [1 - (now - at) / seconds, stacked(values)]) };
      })
      .reverse();
    const total = count(sum(models, value));
    return h(
      "section.card",
      h("h2", title),
      h("p.figure", h("b", total), unit),
      plot(`${title} by model, now ${total} ${unit}`, lines, [`${duration(seconds)} ago`, "now"]),
    );
  });
  return [
    h("div.columns", cards),
    h(
      "p.legend",
      active.map(({ name, colour }) => h(`span.${colour}`, name)),
    ),
  ];
}

const workerRow = (worker) =>
  h(
    "tr",
    { key: worker.id },
    h("td", h("b", worker.model), h("small", worker.id)),
    h("td", worker.device, h("small", worker.revision?.slice(0, 12))),
    h("td", badge(worker.state), worker.state !== "ready" && h("small", worker.detail)),
    h("td", h("span.gauge", meter(worker.busy), `${Math.round(100 * worker.busy)}%`)),
    h("td", count(worker.running)),
    h("td", rate(worker.rate)),
    h("td", count(worker.jobs)),
  );

const modelRow = (model) =>
  h(
    "tr",
    { key: model.name },
    h("td", h("b", model.name)),
    h(
      "td",
      model.tasks.map((task) => h("span.tag", { class: model.default_for.includes(task) && "chosen" }, task)),
    ),
    h("td", model.workers.length || h("span.soft", "none")),
    h("td", count(model.queued)),
    h("td", model.queued ? duration(Math.max(0, ...model.queues.map((queue) => queue.age))) : h("span.soft", "–")),
  );

export function overview({ signal }) {
  const place = h("div.stack");
  function draw() {
    const { models } = sampled;
    const workers = models.flatMap((model) => model.workers);
    update(
      place,
      plots(models),
      h("h2", "Workers"),
      workers.length
        ? table(["Model", "Device", "State", "Busy", "In hand", "Rate", "Jobs done"], workers.map(workerRow))
        : empty("No worker is running. ", h("code", "framequeue serve"), " starts one at a model's first job."),
      h("h2", "Models"),
      table(["Model", "Tasks (default in colour)", "Workers", "Queued", "Longest wait"], models.map(modelRow)),
    );
  }
  sampled.addEventListener("sample", draw, { signal });
  if (samples.length) draw();
  return place;
}
