// The service's OpenAPI document, to read.

import { request } from "./api.js";
import { h } from "./dom.js";

/** The document marks code with backticks. */
const prose = (text = "") => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

const nameOf = (schema) => schema.$ref.split("/").pop();

function typeOf(schema) {
  if (schema.$ref) return nameOf(schema);
  if (schema.enum || "const" in schema)
    return (schema.enum ?? [schema.const]).map((x) => JSON.stringify(x)).join(" | ");
  if (schema.anyOf || schema.oneOf) return (schema.anyOf ?? schema.oneOf).map(typeOf).join(" | ");
  if (schema.type === "array") return `[${typeOf(schema.items ?? {})}]`;
  return schema.title && schema.properties ? schema.title : (schema.format ?? schema.type ?? "any");
}

function fieldList(fields) {
  const row = ({ name, schema, required, description }) => {
    const need = required ? "required" : "default" in schema && `default ${JSON.stringify(schema.default)}`;
    return [
      h("dt", h("code", name)),
      h("dd", h("span.soft", typeOf(schema), need && `, ${need}`), " ", prose(description ?? schema.description)),
    ];
  };
  return h("dl.segments", fields.map(row));
}

const objectView = ({ properties = {}, required = [] }) =>
  fieldList(Object.entries(properties).map(([name, schema]) => ({ name, schema, required: required.includes(name) })));

function route([path, method, operation], schemas) {
  const bodies = Object.entries(operation.requestBody?.content ?? {});
  const reply = ([status, { description, content = {} }]) => {
    const kinds = Object.entries(content).map(([type, { schema }]) =>
      schema?.$ref || schema?.properties ? typeOf(schema) : type,
    );
    return [h("dt", status), h("dd", kinds.join(", "), " ", h("span.soft", description))];
  };
  const parameters = operation.parameters?.map((x) => ({ ...x, name: `${x.name} (${x.in})` }));
  return h(
    "details.route",
    h(
      "summary",
      h("span.badge", { class: method === "get" ? "busy" : "good" }, method.toUpperCase()),
      h("code", path),
      h("span.soft", operation.summary),
    ),
    operation.description && h("p", prose(operation.description)),
    parameters && [h("h3", "Parameters"), fieldList(parameters)],
    bodies.map(([type, { schema }]) => [
      h("h3", `Body, as ${type}`),
      objectView(schema.$ref ? schemas[nameOf(schema)] : schema),
    ]),
    h("h3", "Replies"),
    h("dl.segments", Object.entries(operation.responses).map(reply)),
  );
}

export async function reference({ signal }) {
  const file = await (await request("openapi.json", { signal })).blob();
  const { info, paths, components } = JSON.parse(await file.text());
  const operations = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map((x) => [path, ...x]),
  );
  const groups = Map.groupBy(operations, ([, , operation]) => operation.tags?.[0] ?? "other");
  const shape = ([name, schema]) =>
    h("details.route", h("summary", h("code", name)), h("p", prose(schema.description)), objectView(schema));
  return [
    h(
      "div.row",
      h("p.grow", `Version ${info.version}. `, prose(info.summary)),
      h("a.button", { href: URL.createObjectURL(file), download: "openapi.json" }, "Save openapi.json"),
    ),
    [...groups].map(([tag, routes]) => [
      h("h2", tag),
      h(
        "div.card.flush",
        routes.map((x) => route(x, components.schemas)),
      ),
    ]),
    h("h2", "shapes"),
    h("div.card.flush", Object.entries(components.schemas).map(shape)),
  ];
}
