// Requests with the user's key, which lasts as long as the tab.

const dialog = document.querySelector("#sign-in");
const signOut = document.querySelector("#sign-out");
const MOST_TRIES = 4;

// `framequeue dashboard` puts the token of the data folder's owner in the link's fragment, which no request carries.
function takeOwnerToken() {
  const token = location.hash.match(/^#owner=(\w+)$/)?.[1];
  if (!token) return;
  sessionStorage.setItem("owner", token);
  history.replaceState(null, "", location.pathname);
}
takeOwnerToken();
addEventListener("hashchange", takeOwnerToken);

signOut.hidden = !sessionStorage.getItem("key");
signOut.onclick = () => {
  sessionStorage.clear();
  location.reload();
};

let signingIn = null;

function askForKey(reason) {
  signingIn ??= new Promise((resolve) => {
    const form = dialog.querySelector("form");
    form.querySelector(".bad").textContent = sessionStorage.getItem("key") ? `${reason.split(";")[0]}.` : "";
    form.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem("key", form.elements.key.value.trim());
      form.reset();
      dialog.close();
      signOut.hidden = false;
      signingIn = null;
      resolve();
    };
    dialog.showModal();
  });
  return signingIn;
}

export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

/** Throws an error with the service's own `code` and words. */
export async function request(path, { json, ...options } = {}) {
  const headers = { "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-") };
  if (json) [options.body, headers["Content-Type"]] = [JSON.stringify(json), "application/json"];
  for (let tries = 1; ; tries++) {
    const [key, owner] = [sessionStorage.getItem("key"), sessionStorage.getItem("owner")];
    if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
    if (owner) headers["Framequeue-Owner"] = owner;
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw error.name === "AbortError" ? error : new Error("The service does not answer. Is it still running?");
    });
    if (response.ok) return response;
    const problem = await response.json().catch(() => ({ detail: `The service answered ${response.status}.` }));
    const delay = Number(response.headers.get("Retry-After"));
    if (response.status === 401) {
      if (key === sessionStorage.getItem("key")) await askForKey(problem.detail);
    } else if (delay && tries < MOST_TRIES && problem.code !== "model_unavailable") await pause(delay);
    else throw Object.assign(new Error(problem.detail), { code: problem.code });
  }
}

export const get = async (path, options) => (await request(path, options)).json();

export const post = (path, options) => get(path, { method: "POST", ...options });

/** Server-sent events as [name, data]. `EventSource` could not send the key. */
export async function* events(path, signal) {
  const reader = (await request(path, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  let [rest, name] = ["", ""];
  for (let chunk; !(chunk = await reader.read()).done;) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("event: ")) name = line.slice("event: ".length);
      if (line.startsWith("data: ")) yield [name, JSON.parse(line.slice("data: ".length))];
    }
  }
}
