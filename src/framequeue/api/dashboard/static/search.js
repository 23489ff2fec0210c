// Search in the output of an `embed` batch, with the frames that match.

import { get, post } from "./api.js";
import { isSearchable } from "./batches.js";
import { h } from "./dom.js";
import { dropZone } from "./drop.js";
import { address, fileName, span } from "./format.js";
import { empty, field, notice, picture } from "./widgets.js";

const MATCHES = 24;

const dataAddress = (file) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), {
      onload: () => resolve(reader.result),
      onerror: () => reject(reader.error),
    });
    reader.readAsDataURL(file);
  });

function matchView({ uri, score, start, end }) {
  const path = address(uri);
  return h(
    "figure.card.flush.match",
    picture("v1/thumbnails", path, { method: "POST", json: { url: uri, start, end, size: 480 } }),
    h(
      "figcaption",
      h("b.clipped", { title: path }, fileName(path)),
      h("small", `cosine ${score.toFixed(3)}`),
      start !== null && h("span.moment", span({ start, end })),
    ),
  );
}

export async function search({ id, signal }) {
  const indexes = (await get("v1/batches?limit=200", { signal })).batches.filter(isSearchable);
  if (!indexes.length) {
    return empty(
      "There is nothing to search yet. Make an index with ",
      h("code", "framequeue batch FOLDER --task embed --out index"),
      ".",
    );
  }
  const outs = [...new Set(indexes.map((batch) => batch.out))];
  const out = h(
    "select",
    outs.map((value) => h("option", { value }, address(value))),
  );
  out.value = indexes.find((batch) => batch.id === id)?.out ?? outs[0];
  const text = h("input", { type: "search", required: true, placeholder: "a red bird" });
  const found = h("div");
  const status = h("p.soft", { role: "status" });
  let latest = 0;

  async function find(query) {
    const turn = ++latest;
    status.textContent = "Searching… The model may have to load first.";
    let [shown, words] = [null, ""];
    try {
      const { matches } = await post("v1/search", {
        json: { out: out.value, query: await query, limit: MATCHES },
        signal,
      });
      [shown, words] = [h("div.matches", matches.map(matchView)), `The ${matches.length} best matches`];
    } catch (error) {
      const refused = error.code === "input_refused" && out.value.startsWith("file:");
      const wayOut = ". If the folder is yours, open the link that `framequeue dashboard` prints.";
      shown = notice({ message: error.message + (refused ? wayOut : "") });
    }
    if (turn !== latest) return;
    status.textContent = words;
    found.replaceChildren(shown);
  }

  function onchoose() {
    text.value = "";
    if (drop.input.files.length) find(dataAddress(drop.input.files[0]).then((url) => ({ url })));
  }

  function onsubmit(event) {
    event.preventDefault();
    drop.clear();
    find({ text: text.value });
  }

  const drop = dropZone("Or by a picture", { signal, onchoose });
  const form = h(
    "form.card.searching",
    { onsubmit },
    field("Index", out),
    field("Look for", text),
    h("button.primary", "Search"),
    drop.element,
  );
  return [form, status, found];
}
