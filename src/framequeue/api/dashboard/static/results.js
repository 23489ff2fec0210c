// A job's result: in a line, and in full. A plug-in's result may have any shape, so each view checks its own.

import { h } from "./dom.js";
import { percent, span, timestamp } from "./format.js";
import { meter, picture } from "./widgets.js";

const [SHOWN_LABELS, SHOWN_NUMBERS, SHOWN_SEGMENTS, SHOWN_CHARACTERS] = [12, 96, 200, 100_000];

const isRanking = (labels) => typeof labels?.[0]?.[0]?.score === "number";
const isVectors = (embeddings) => Array.isArray(embeddings?.[0]);
const isScores = (scores) => typeof scores?.[0]?.logprob === "number";
const byLogprob = (scores) => scores.toSorted((a, b) => b.logprob - a.logprob);

export const json = (value) => h("pre", JSON.stringify(value, null, 2).slice(0, SHOWN_CHARACTERS));

export function resultLine({ text, labels, embeddings, scores, images, ...rest }) {
  if (text && typeof text === "string") return text;
  if (isRanking(labels)) {
    const likely = labels[0].slice(0, 3).filter((x, place) => !place || x.score >= 0.01);
    return likely.map((x) => `${x.label} ${percent(x.score)}`).join(", ");
  }
  if (isVectors(embeddings)) return `${embeddings.length} × ${embeddings[0].length} numbers`;
  if (isScores(scores))
    return byLogprob(scores)
      .map((x) => `${x.continuation} ${x.logprob.toFixed(2)}`)
      .join(", ");
  if (images?.length) return `${images.length} picture(s)`;
  return JSON.stringify({ text, labels, embeddings, scores, ...rest }).slice(0, 200);
}

const bars = (rows) =>
  h(
    "div.bars",
    rows.slice(0, SHOWN_LABELS).map(([name, share, words]) => [h("span", name), meter(share), h("span.soft", words)]),
  );

function ranking(labels) {
  const peak = (x) => (typeof x.peak_time === "number" ? `, clearest at ${timestamp(x.peak_time)}` : "");
  return bars(labels.map((x) => [x.label, x.score, percent(x.score) + peak(x)]));
}

function vector(numbers) {
  const shown = numbers.slice(0, SHOWN_NUMBERS);
  const most = Math.max(...shown.map(Math.abs)) || 1;
  const d = shown.map((x, at) => `M${at + 0.5},0V${(-x / most).toFixed(3)}`).join("");
  return [
    h(
      "svg.vector",
      { viewBox: `0 -1 ${shown.length} 2`, preserveAspectRatio: "none", "aria-hidden": "true" },
      h("path", { d }),
    ),
    h("small", `The first ${shown.length} of ${numbers.length} numbers`),
  ];
}

function madePicture(url) {
  if (/^\/v1\/jobs\/\w+\/files\/[\w.]+$/.test(url)) return picture(url.slice(1), "A picture that the job made");
  return /^data:image\//.test(url) && h("span.picture", h("img", { src: url, alt: "A picture that the job made" }));
}

export function resultView(result) {
  const { text, labels, embeddings, scores, images, segments, warnings } = result;
  const views = [
    typeof text === "string" &&
      h("p.answer", text, result.finish_reason === "length" && h("span.soft", " (cut short)")),
    isRanking(labels) && labels.map(ranking),
    isVectors(embeddings) && embeddings.slice(0, 4).map(vector),
    isScores(scores) && bars(byLogprob(scores).map((x) => [x.continuation, Math.exp(x.logprob), x.logprob.toFixed(2)])),
    Array.isArray(images) && h("div.gallery", images.map(madePicture)),
  ].filter(Boolean);
  const segment = ({ start, end, frame_times, ...own }) => [h("dt", span({ start, end })), h("dd", resultLine(own))];
  return [
    views.length ? views : json({ ...result, segments: undefined }),
    Array.isArray(segments) && h("dl.segments", segments.slice(0, SHOWN_SEGMENTS).map(segment)),
    Array.isArray(warnings) && warnings.map((warning) => h("p.notice.warn", warning)),
  ];
}
