// Renders the reasons for one answer, with one fact on each line. The wording follows
// tfkge/inference/reasons.py and tfkge/features/reason_codes.py.
import { TAILS, VARIABLE_ID } from "./constants.js";
import { createElement, formatCount, formatNumber } from "./dom.js";
import { hashString } from "./features.js";

const EARTH_DIAMETER_METERS = 12_742_000;
const [SAME_NAME, ENTITY_CONTAINS_NAME, ANSWER_CONTAINS_NAME, SAME_CATEGORY, DISTANCE, PEER_CATEGORY] = [0, 1, 2, 3, 4, 5]; // else a peer's distance
const MIN_SURPRISING_GAP = 0.25; // between an answer's probability and its reasons' largest figure

// A reason stands for `pathCount` paths that differ only in the entity next to the answer.
const isGroupOfBystanders = ({ facts, pathCount }) => facts.length === 3 && pathCount > 1;

// `result` is one of `Model.suggest` for `query`.
export function renderReasons({ model, formatter }, query, result) {
  const { id, probability, reasons, featureReasons, conflict } = result;
  const renderReason = (lines) => createElement("p", { className: "reason" }, ...lines);
  const [strongest, ...others] = reasons.map((reason) =>
    renderReason(isGroupOfBystanders(reason) ? renderGroup(reason, id, query.direction, formatter) : renderPath(reason, formatter)),
  );
  const featureLines = featureReasons.map((code) =>
    createElement("span", { className: "feature" }, formatFeatureReason(code, query.entity, id, model.features, formatter)),
  );
  const summary = createElement("summary", {}, formatCount(others.length, "more path"));
  const caveatParts = strongest && renderCaveat(probability, reasons, conflict, formatter);
  const canHavePaths = query.newEntity?.facts.length !== 0;
  const children = [
    featureLines.length && renderReason(featureLines),
    strongest ?? (!featureLines.length && canHavePaths && "No path supports this."),
    others.length && createElement("details", {}, summary, ...others),
    caveatParts && createElement("p", { className: "caveat" }, ...caveatParts),
  ];
  return createElement("div", { className: "reasons" }, ...children);
}

// `other` is a known answer that the answer resembles, or -1 for the query's entity. For a peer kind,
// it is an entity that has the answer and that the query's entity resembles.
function formatFeatureReason([reasonKind, columnIndex, value, other], entity, answer, { schema, categories }, formatter) {
  const { name: column, kind } = schema[columnIndex];
  const verb = kind === "name" ? "contains" : "mentions";
  const [entityName, answerName, otherName] = [entity, answer, other].map((id) => formatter.getName(id));
  if (reasonKind === SAME_NAME) return "They have the same name.";
  if (reasonKind === ENTITY_CONTAINS_NAME) return `The ${column} of ${entityName} ${verb} "${answerName}".`;
  if (reasonKind === ANSWER_CONTAINS_NAME) return `Its ${column} ${verb} "${entityName}".`;
  const peer = `${otherName}, which has this answer`;
  if (reasonKind === SAME_CATEGORY || reasonKind === PEER_CATEGORY) {
    const category = categories[column].find((text) => hashString(`${column}=${text}`) === value);
    if (reasonKind === PEER_CATEGORY) return `Like ${peer}, ${entityName} has ${column} "${category}".`;
    return `${other < 0 ? "Both have" : `Like ${otherName}, it has`} ${column} "${category}".`;
  }
  // `value` is the length of the chord, in metres.
  const kilometers = (EARTH_DIAMETER_METERS / 1000) * Math.asin(Math.min(value / EARTH_DIAMETER_METERS, 1));
  const distance = kilometers < 10 ? kilometers.toFixed(1) : formatNumber(Math.round(kilometers));
  if (reasonKind !== DISTANCE) return `${entityName} is ${distance} km from ${peer}.`;
  return other < 0 ? `They are ${distance} km apart.` : `It is ${distance} km from ${otherName}.`;
}

function renderPath({ facts, confidence, cases, pathCount, isTruncated }, formatter) {
  const sentences = [
    pathCount > 1 && `Likewise through ${isTruncated ? "at least " : ""}${formatNumber(pathCount - 1)} more.`,
    `Held in ${Math.round(100 * confidence)}% of ${formatCount(cases, "case")}.`,
  ];
  const support = createElement("span", { className: "support" }, sentences.filter(Boolean).join(" "));
  return [...facts.map((fact) => formatter.renderFact(fact)), support];
}

// Counts the entities next to the answer, and names none of them.
function renderGroup({ facts, pathCount, setSize, isTruncated }, answer, direction, formatter) {
  const [first, second, last] = direction === TAILS ? facts : facts.toReversed();
  const bystander = last[0] === answer ? last[2] : last[0];
  const renderPattern = (fact) =>
    formatter.renderFact(fact.map((id, index) => (index !== 1 && id === bystander ? VARIABLE_ID : id)));
  const countText = `For ${isTruncated ? "at least " : ""}${formatNumber(pathCount)} of the ${formatNumber(setSize)} X where `;
  return [formatter.renderFact(first), createElement("span", {}, countText, renderPattern(second), ":"), renderPattern(last)];
}

// Explains a probability that is far from the reasons' figures.
function renderCaveat(probability, reasons, conflict, formatter) {
  const getFigure = (reason) => (isGroupOfBystanders(reason) ? reason.pathCount / reason.setSize : reason.confidence);
  const figure = Math.max(0, ...reasons.map(getFigure));
  if (conflict && (probability ?? 0) < figure / 2) return ["But ", formatter.renderFact(conflict), " already, and another is rare."];
  if (!(Math.abs(figure - probability) > MIN_SURPRISING_GAP)) return undefined;
  if (probability < figure / 2) return ["That is an average; on all the evidence, this answer is less likely."];
  return figure < probability / 2 ? ["The probability rests on other evidence."] : undefined;
}
