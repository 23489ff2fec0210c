// Webhook deliveries, and sending one again.

import { post } from "./api.js";
import { h } from "./dom.js";
import { address, clock, duration } from "./format.js";
import { action, badge, empty, listing, table } from "./widgets.js";

function tries({ tries, try_count: count }) {
  if (!count) return h("span.soft", "none yet");
  const lines = tries
    .toReversed()
    .map(({ at, status, seconds, error, reply }) => [
      h("dt", clock(at)),
      h(
        "dd",
        `${status ?? "no answer"}, in ${duration(seconds)}`,
        h("small.clipped", { title: reply }, error ?? reply),
      ),
    ]);
  const last = tries.at(-1);
  return h(
    "details",
    h("summary", `${count}, the last ${last.status ? `answered ${last.status}` : "with no answer"}`),
    h("dl.segments", lines),
  );
}

function row(delivery, refresh) {
  const page = delivery.subject.startsWith("batch_") ? "batches" : "jobs";
  const replay = () => post(`v1/webhooks/deliveries/${encodeURIComponent(delivery.id)}/replay`).then(refresh);
  return h(
    "tr",
    { key: delivery.id },
    h(
      "td.tight",
      h("a", { href: `#/${page}/${delivery.subject}` }, delivery.type),
      h("small", clock(delivery.created_at)),
    ),
    h("td", address(delivery.url)),
    h("td.tight", badge(delivery.status), delivery.next_try_at && h("small", `next at ${clock(delivery.next_try_at)}`)),
    h("td.wide", tries(delivery)),
    h("td.tight", action("Replay", replay)),
  );
}

export const deliveries = ({ signal }) =>
  listing(
    "v1/webhooks/deliveries",
    { status: ["pending", "delivered", "failed"] },
    signal,
    ({ deliveries }, refresh) =>
      deliveries.length
        ? table(
            ["Event", "To", "Status", "Tries", "Again"],
            deliveries.map((delivery) => row(delivery, refresh)),
          )
        : empty("No deliveries here. A job or a batch with a ", h("code", "webhook"), " makes one when it ends."),
  );
