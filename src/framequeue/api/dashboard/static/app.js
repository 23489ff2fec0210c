// The pages, and which one the address names.

import { batches } from "./batches.js";
import { deliveries } from "./deliveries.js";
import { h, update } from "./dom.js";
import { jobs } from "./jobs.js";
import { overview, watchService } from "./overview.js";
import { reference } from "./reference.js";
import { search } from "./search.js";
import { tryModel } from "./try.js";
import { notice } from "./widgets.js";

// Each has a title, the path of its icon, and what draws it.
const PAGES = new Map([
  ["overview", ["Overview", "M2 11h3.5l2.5-7 4 12 2.5-5H18", overview]],
  ["jobs", ["Jobs", "M3 5h2M8 5h9M3 10h2M8 10h9M3 15h2M8 15h9", jobs]],
  ["batches", ["Batches", "M10 3l7 3.5-7 3.5-7-3.5zM3 10l7 3.5 7-3.5M3 13.5l7 3.5 7-3.5", batches]],
  ["webhooks", ["Webhooks", "M17 3L3 8.5l6 2.5 2.5 6zM17 3l-8 8", deliveries]],
  ["try", ["Try a model", "M6 3.5v13l10.5-6.5z", tryModel]],
  ["search", ["Search", "M14 8.5a5.5 5.5 0 1 1-11 0 5.5 5.5 0 0 1 11 0M12.5 12.5l4.5 4.5", search]],
  ["api", ["API", "M7 5l-5 5 5 5M13 5l5 5-5 5", reference]],
]);

const main = document.querySelector("main");
let shown = new AbortController();

async function showPage(event) {
  const [, named, id] = location.hash.split("/");
  const name = PAGES.has(named) ? named : location.pathname.endsWith("/docs") ? "api" : "overview";
  const [title, , draw] = PAGES.get(name);
  const link = ([page, [label, d]]) =>
    h(
      "a",
      { href: `#/${page}`, "aria-current": page === name && "page" },
      h("svg", { viewBox: "0 0 20 20", "aria-hidden": "true" }, h("path", { d })),
      label,
    );
  update(document.querySelector("nav"), [...PAGES].map(link));
  document.title = `${title} · framequeue`;

  shown.abort();
  const { signal } = (shown = new AbortController());
  const place = h("div.stack");
  main.replaceChildren(h("h1", { tabindex: -1 }, title), place);
  if (event) main.firstChild.focus();
  try {
    update(place, await draw({ id, signal }));
  } catch (error) {
    update(place, notice(error));
  }
}

const theme = document.querySelector("#theme");
theme.value = localStorage.getItem("theme") ?? "";
theme.onchange = () => localStorage.setItem("theme", (document.documentElement.style.colorScheme = theme.value));
theme.onchange();

document.querySelector("#skip").onclick = () => main.firstChild.focus();
addEventListener("hashchange", showPage);
showPage();
watchService(document.querySelector("#trouble"));
