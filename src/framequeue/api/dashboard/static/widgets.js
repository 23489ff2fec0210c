// What several pages show.

import { get, pause, request } from "./api.js";
import { h, loader, update } from "./dom.js";
import { duration } from "./format.js";

const REFRESH_SECONDS = 2;
const TONES = {
  good: ["succeeded", "ready", "delivered"],
  bad: ["failed", "stalled", "expired", "at risk"],
  busy: ["running", "loading"],
  warn: ["queued", "pending", "paused", "stopping"],
};

export const badge = (word) =>
  h("span.badge", { class: Object.keys(TONES).find((tone) => TONES[tone].includes(word)) }, word);

export const notice = (error) => h("p.notice.bad", { role: "alert" }, error.message);

export const empty = (...words) => h("p.card.empty", words);

export const field = (label, control, hint) => h("label.field", h("span", label), control, hint && h("small", hint));

export const options = (values) => values.map((value) => h("option", { value }, value));

export const table = (headings, rows) =>
  h(
    "div.card.flush",
    { tabindex: 0, role: "region", "aria-label": headings.join(", ") },
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          headings.map((x) => h("th", { scope: "col" }, x)),
        ),
      ),
      h("tbody", rows),
    ),
  );

/** The pairs whose value is not empty. */
export const facts = (pairs) =>
  h(
    "dl.facts",
    Object.entries(pairs).map(([name, value]) => value && h("div", h("dt", name), h("dd", value))),
  );

export const meter = (share) => h("span.meter", h("span", { style: `width: ${100 * share}%` }));

/** Seconds by stage, as one bar. */
export function stages(seconds, { legend = true } = {}) {
  const spent = ["queue", "list", "fetch", "decode", "model", "write"].filter((stage) => seconds[stage] > 0);
  const total = spent.reduce((sum, stage) => sum + seconds[stage], 0);
  const words = (stage) => `${stage} ${duration(seconds[stage])}`;
  const parts = spent.map((stage) => h(`span.${stage}`, { style: `width: ${(100 * seconds[stage]) / total}%` }));
  const label = spent.map(words).join(", ");
  return [
    h("span.meter.stages", { role: "img", "aria-label": label || "not started", title: label }, parts),
    legend &&
      h(
        "p.legend",
        spent.map((stage) => h(`span.${stage}`, words(stage))),
      ),
  ];
}

// Thumbnails may be slow, so they get few of the browser's six connections, and a line of their own.
const pictureLoader = loader(2);
export const later = loader(2);

/** An `img` could not send the key. */
export const picture = (path, alt, options) =>
  pictureLoader("span.picture", path + JSON.stringify(options), async () =>
    blobImage(await (await request(path, options)).blob(), alt),
  );

const blobImage = (blob, alt) =>
  h("img", { src: URL.createObjectURL(blob), alt, onload: (event) => URL.revokeObjectURL(event.target.src) });

/** A button for a request, which may be refused. */
export function action(label, act) {
  async function onclick({ currentTarget: button }) {
    if (button.hasAttribute("aria-busy")) return;
    button.setAttribute("aria-busy", "true");
    try {
      await act();
    } catch (error) {
      alert(error.message);
    }
    button.removeAttribute("aria-busy");
  }
  return h("button", { type: "button", onclick }, label);
}

/** Draws into `place` now and every two seconds, while `again()`. Gives the function that draws at once. */
export function live(place, signal, draw, again = () => true) {
  let latest = 0;
  async function refresh() {
    const turn = ++latest;
    const drawn = await draw().catch(notice);
    if (turn === latest && !signal.aborted) update(place, drawn);
  }
  (async () => {
    await refresh();
    while (!signal.aborted) {
      await pause(REFRESH_SECONDS);
      if (!signal.aborted && !document.hidden && again()) await refresh();
    }
  })();
  return refresh;
}

/** A live list, newest first, with filters and pages. `draw` gets a page's reply, and a way to fetch it again. */
export function listing(path, filters, signal, draw) {
  const place = h("div.stack");
  let cursors = [];
  const turn = (change) => () => {
    cursors = change(cursors);
    refresh();
  };
  const selects = Object.entries(filters).map(([name, values]) =>
    h("select", { name, onchange: turn(() => []) }, h("option", { value: "" }, "all"), options(values)),
  );
  const following = h("input", { type: "checkbox", checked: true });
  const pageButton = (label, change) =>
    h("button", { "aria-disabled": String(!change), onclick: change && turn(change) }, label);
  async function page() {
    const chosen = selects.filter((x) => x.value).map((x) => [x.name, x.value]);
    const query = new URLSearchParams([["limit", 20], ["after", cursors.at(-1) ?? ""], ...chosen]);
    const reply = await get(`${path}?${query}`, { signal });
    const newer = pageButton("Newer", cursors.length ? (all) => all.slice(0, -1) : null);
    const older = pageButton("Older", reply.next ? (all) => [...new Set([...all, reply.next])] : null);
    return [draw(reply, refresh), (reply.next || cursors.length > 0) && h("p.row.end", { key: "pages" }, newer, older)];
  }
  const refresh = live(place, signal, page, () => following.checked);
  return [
    h(
      "div.row.filters",
      selects.map((x) => h("label", x.name, x)),
      h("label", following, "live"),
    ),
    place,
  ];
}
