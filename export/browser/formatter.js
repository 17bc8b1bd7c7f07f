// Formats queries and facts as English: the relation `in_continent` gives "Spain is in continent Europe".
import { TAILS, VARIABLE_ID } from "./constants.js";
import { createElement, formatCount } from "./dom.js";

const BLANK = "…";
const ENDS_IN_PREPOSITION = / (in|on|at|of|to|by|for|from|with)$/;

export class Formatter {
  #model;
  #phrases;
  newEntityName = "";

  constructor(model) {
    this.#model = model;
    const phrases = model.relations.names.map(formatRelation);
    const groups = Map.groupBy(phrases, (phrase) => phrase);
    this.#phrases = phrases.map((phrase, id) =>
      groups.get(phrase).length > 1 ? model.relations.labels[id] : phrase,
    );
  }

  // An undefined `id` gives a blank, and one out of range the new entity's name.
  getName(id) {
    if (id === VARIABLE_ID) return "X";
    return id === undefined ? BLANK : (this.#model.entities.names[id] ?? this.newEntityName);
  }

  // Returns an element with the entity's name, and its label if the name is ambiguous.
  renderEntity(id) {
    const { entities, descriptions } = this.#model;
    const label = entities.hasAmbiguousName(id) && entities.labels[id];
    // <wbr> lets a narrow screen wrap a name after a slash, rather than inside a word.
    const parts = this.getName(id).split(/(?<=[/_])/).flatMap((part) => [part, createElement("wbr")]);
    const properties = descriptions?.[id] ? { title: descriptions[id] } : {};
    return createElement("bdi", properties, ...parts, label && createElement("small", {}, ` [${label}]`));
  }

  // Returns a combobox option's children: the name, and details that disambiguate it.
  renderEntityOption(id) {
    const { entities, descriptions, facts } = this.#model;
    const edges = facts?.getEdges(id) ?? [];
    const sampleEdge = edges.find(({ direction }) => direction === TAILS) ?? edges[0];
    const details = [
      descriptions?.[id] || (sampleEdge && this.#formatEdge(sampleEdge)),
      facts && formatCount(edges.length, "fact"),
      entities.labels[id] !== entities.names[id] && entities.labels[id],
    ];
    return [
      createElement("bdi", {}, entities.names[id]),
      createElement("small", {}, details.filter(Boolean).join(" · ")),
    ];
  }

  formatQuery(name, { relation, direction }) {
    const phrase = this.#phrases[relation];
    if (direction !== TAILS) return `${BLANK} ${phrase} ${name}?`;
    const hasTailType = phrase.startsWith("is in ") && !ENDS_IN_PREPOSITION.test(phrase);
    return hasTailType ? `${name} ${phrase.replace("is in", "is in which")}?` : `${name} ${phrase} ${BLANK}?`;
  }

  formatFact([head, relation, tail]) {
    return `${this.getName(head)} ${this.#phrases[relation]} ${this.getName(tail)}`;
  }

  renderFact([head, relation, tail]) {
    const link = createElement("i", {}, this.#phrases[relation]);
    const children = [this.renderEntity(head), " ", link, " ", this.renderEntity(tail)];
    return createElement("span", { className: "fact" }, ...children);
  }

  // Formats a fact without its source entity: "borders Spain".
  #formatEdge({ relation, direction, entity }) {
    const [phrase, name] = [this.#phrases[relation], this.getName(entity)];
    return direction === TAILS ? `${phrase} ${name}` : `${name} ${phrase} it`;
  }
}

// "/people/person/place_of_birth" and "placeOfBirth" both give "place of birth".
function formatRelation(name) {
  const phrase = (name.startsWith("/") ? name.split("/").at(-1) : name)
    .replace(/(?<=\p{Ll})\p{Lu}(?=\p{Ll})/gu, (capital) => ` ${capital.toLowerCase()}`)
    .replace(/^[A-Z]+(_[A-Z]+)+$/, (capitals) => capitals.toLowerCase())
    .replaceAll("_", " ")
    .trim();
  // A heuristic: "part of" lacks a verb, but "consists of" has one.
  const lacksVerb = /^(in|on|at|from) |^\w+(?<![^s]s|ed) of$|^\w+ed by$/.test(phrase);
  return lacksVerb ? `is ${phrase}` : phrase || name;
}
