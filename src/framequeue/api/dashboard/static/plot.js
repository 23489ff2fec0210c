// Lines over time. The drawing stretches to its box, and the words stay in HTML so that they do not.

import { h } from "./dom.js";
import { count } from "./format.js";

/** The least of 2, 4, 6, 10, 20, ... that holds `value`, so that its half is round too. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return power * [2, 4, 6, 10].find((step) => step * power >= value);
}

/** Each line has a `colour` class and `points` of [x, value], with x from 0 to 1. */
export function plot(label, lines, [left, right]) {
  const top = ceiling(Math.max(0, ...lines.flatMap((line) => line.points.map(([, value]) => value))));
  const shapes = lines.map(({ colour, points }) => {
    const placed = points.map(([x, value]) => `${(100 * x).toFixed(2)},${(100 - (100 * value) / top).toFixed(2)}`);
    const d = `M${placed.join("L")}`;
    return [h(`path.area.${colour}`, { d: `${d}V100H${100 * points[0][0]}Z` }), h(`path.line.${colour}`, { d })];
  });
  const grid = h("path.grid", { d: "M0,0H100M0,50H100M0,100H100" });
  return h(
    "div.plot",
    { role: "img", "aria-label": label },
    h(
      "div.scale",
      [top, top / 2, 0].map((value) => h("span", count(value))),
    ),
    h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, shapes, grid),
    h("div.axis", h("span", left), h("span", right)),
  );
}
