// The inputs for a new entity's text and attributes, one for each column of the export's schema.
import { createElement } from "./dom.js";

const MAX_CHECKBOXES = 40;

export class FeatureForm {
  #form;
  #schema;

  // `features` is undefined for an export without them. The name has its own input, and a user's
  // vector has none.
  constructor(form, features) {
    this.#form = form;
    this.#schema = features?.schema ?? [];
    const fields = this.#schema
      .filter(({ kind }) => kind !== "name" && kind !== "vector")
      .map((column) => renderField(column, features.categories[column.name]));
    form.replaceChildren(...fields);
    form.hidden = !fields.length;
    form.onsubmit = (event) => event.preventDefault();
  }

  // The texts of each column that has any, as [name, texts] pairs.
  get value() {
    const data = new FormData(this.#form);
    return this.#schema
      .map(({ name }) => [name, data.getAll(toFieldName(name))])
      .filter(([, texts]) => texts.some((text) => text.trim()));
  }

  set value(pairs) {
    const textsByField = new Map(pairs.map(([name, texts]) => [toFieldName(name), [...texts]]));
    for (const element of this.#form.querySelectorAll("[name]")) {
      const texts = textsByField.get(element.name) ?? [];
      if (element.type === "checkbox") element.checked = texts.includes(element.value);
      else if (element.options) for (const option of element.options) option.selected = texts.includes(option.value);
      else element.value = texts.shift() ?? "";
    }
  }
}

// Converts a new entity's name and `FeatureForm.value` to the cells that `prepareFeatures` takes.
export function parseCells(schema, { name, features }) {
  const textsByColumn = new Map(features);
  return schema.map((column) => {
    const texts = textsByColumn.get(column.name);
    if (column.kind === "name") return name || undefined;
    if (!texts || column.kind === "text") return texts?.[0];
    if (column.kind.startsWith("categor")) return texts;
    const numbers = texts.map(column.kind === "date" ? parseFractionalYear : parseFloat);
    return numbers.every(Number.isFinite) ? numbers : undefined;
  });
}

function parseFractionalYear(text) {
  const date = new Date(text);
  const [start, end] = [0, 12].map((month) => new Date(date).setUTCMonth(month, 1));
  return date.getUTCFullYear() + (date - start) / (end - start);
}

// The prefix keeps a column such as "hidden" from shadowing that property of the form.
function toFieldName(columnName) {
  return `feature:${columnName}`;
}

function renderField({ name: columnName, kind }, categories) {
  const [name, title] = [toFieldName(columnName), columnName.replaceAll("_", " ")];
  const renderLabel = (text, input) => createElement("label", { className: kind }, text, input);
  const renderNumber = (properties) => createElement("input", { name, type: "number", step: "any", ...properties });
  if (kind === "text") return renderLabel(title, createElement("textarea", { name, rows: 2 }));
  if (kind === "date") return renderLabel(title, createElement("input", { name, type: "date" }));
  if (kind === "number") return renderLabel(title, renderNumber());
  if (kind === "location") {
    const inputs = [["latitude", 90], ["longitude", 180]].map(([text, max]) =>
      renderNumber({ min: -max, max, placeholder: text, ariaLabel: text }),
    );
    return createElement("fieldset", { className: kind }, createElement("legend", {}, title), ...inputs);
  }
  if (kind === "categories" && categories.length <= MAX_CHECKBOXES) {
    const boxes = categories.map((value) => createElement("label", {}, createElement("input", { name, value, type: "checkbox" }), value));
    return createElement("fieldset", { className: kind }, createElement("legend", {}, title), ...boxes);
  }
  const select = createElement("select", { name, multiple: kind === "categories" }, kind === "category" && new Option());
  for (const value of categories) select.append(new Option(value, value));
  return renderLabel(title, select);
}
