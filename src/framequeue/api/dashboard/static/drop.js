// A file input that also takes files dropped or pasted anywhere on the page.

import { h, update } from "./dom.js";

export function dropZone(label, { multiple, signal, onchoose = () => {} }) {
  const input = h("input", { type: "file", multiple, "aria-label": label, onchange: chosen });
  const words = h("span", label);
  const element = h("label.drop", input, words);
  function chosen() {
    const names = [...input.files].map((file) => file.name).join(", ");
    update(words, names ? h("b", names) : label);
    onchoose();
  }
  function take(event, files) {
    element.classList.remove("over");
    if (!files.length) return;
    event.preventDefault();
    input.files = files;
    chosen();
  }
  function hover(event) {
    event.preventDefault();
    element.classList.toggle("over", event.type === "dragover");
  }
  for (const type of ["dragover", "dragleave"]) addEventListener(type, hover, { signal });
  addEventListener("drop", (event) => take(event, event.dataTransfer.files), { signal });
  addEventListener("paste", (event) => take(event, event.clipboardData.files), { signal });
  function clear() {
    input.value = "";
    update(words, label);
  }
  return { element, input, clear };
}
